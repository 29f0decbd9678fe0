"""The suite's doors for Django. Importing this configures Django for good, so it is not done in an ordinary run.

Tests pass live objects and patch modules, so each site is served from a thread: by uvicorn, or by gunicorn's own
threaded worker. A real process has one host; here each site has its own, which a context variable selects.
"""

import os
import sys
import tempfile
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from unittest.mock import patch

import django
import pytest
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from gunicorn.config import Config
from gunicorn.glogging import Logger
from gunicorn.workers.gthread import ThreadWorker

from perdure.api import Settings
from perdure.django import conf, host
from tests.django_app.manage import PROJECT
from tests.django_app.servers import AT_THE_ROOT, Server, served_project
from tests.serving import _listen, serve, until

NEED_A_BODY_UNREAD = {
    "test_a_body_is_refused_at_its_limit_whether_declared_or_chunked",
    "test_a_body_that_stalls_times_out_and_one_that_is_cut_off_is_not_used",
    "test_uploads_are_paid_for_before_they_are_read_and_again_when_attached",
}
_here = ContextVar("here")

with (
    patch.dict(os.environ, served_project(tempfile.gettempdir(), settings=AT_THE_ROOT).env),
    patch.object(sys, "path", [str(PROJECT), *sys.path]),
):
    django.setup()
_WSGI, _ASGI = get_wsgi_application(), get_asgi_application()
host.current = lambda serving: _here.get()


def door(server, request):
    if server == "uvicorn" and request.node.name in NEED_A_BODY_UNREAD:
        pytest.skip("under ASGI, Django reads the whole body before any middleware or view is called")

    @contextmanager
    def open_door(runtime, **settings):
        with patch.object(conf, "api_settings", lambda: Settings(**settings)):
            here = host.Host(runtime)
        try:
            with {"gunicorn": _gunicorn, "uvicorn": _uvicorn}[server](here) as url:
                yield url
                here.block_on(_drain(here))
        finally:
            here.close()

    return open_door


async def _drain(here):
    here.api.streams.drain()


def _uvicorn(here):
    async def application(scope, receive, send):
        _here.set(here)
        await _ASGI(scope, receive, send)

    return serve(application, lifespan="off")


class _Worker(ThreadWorker):
    def init_signals(self):
        """Only the main thread can."""

    def load_wsgi(self):
        self.wsgi = self.app


@contextmanager
def _gunicorn(here):
    def application(environ, start_response):
        _here.set(here)
        return _WSGI(environ, start_response)

    config, (listener, url) = Config(), _listen()
    for name, value in {"threads": 20, "keepalive": 60, "graceful_timeout": 5, "pre_request": _in_order()}.items():
        config.set(name, value)
    worker = _Worker(0, os.getppid(), [listener], application, 30, config, Logger(config))
    thread = threading.Thread(target=worker.init_process, daemon=True)
    thread.start()
    try:
        until(lambda: worker.booted)
        yield url
    finally:
        worker.handle_exit(None, None)
        thread.join()
        worker.tmp.close()
        for end in worker.PIPE:
            os.close(end)


def _in_order():
    """A test takes "100 Continue" to mean that its body is being read, but gunicorn says it before calling Django."""
    reading = threading.Event()
    reading.set()

    def pre_request(worker, request):
        reading.wait(10)
        if ("EXPECT", "100-continue") in request.headers:
            reading.clear()
            read = request.body.read
            request.body.read = lambda size: reading.set() or read(size)

    return pre_request


def process(server, folder, database, QUOTA="{}", **variables):
    settings = f"{AT_THE_ROOT}import json; PERDURE['QUOTA'] = json.loads({QUOTA!r})\n"
    if database.startswith("sqlite"):
        settings += f"DATABASES['default']['NAME'] = {database.removeprefix('sqlite:///')!r}\n"
    project = served_project(folder, database if database.startswith("postgres") else None, settings, **variables)
    return Server(project, {"gunicorn": "gthread", "uvicorn": "uvicorn"}[server]).started()
