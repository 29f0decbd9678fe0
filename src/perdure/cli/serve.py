"""`serve`: an app behind the HTTP API. It never listens beyond this machine without an identity to check."""

import ipaddress
import json
import logging
import os
import secrets
import shlex
import socket
import threading
from contextlib import suppress
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, Any

import click

from perdure import UsageError
from perdure.cli.apps import database_option, load, note_idle_schedules, prepare_models, server_of
from perdure.cli.logs import start_logging
from perdure.cli.terminal import write
from perdure.core.errors import missing_extra
from perdure.store.database import database_url

if TYPE_CHECKING:
    from perdure.server import Server, Settings

log = logging.getLogger("perdure.serve")
_KEY_CHARACTERS = 16
_REQUEST_SECONDS = 10
"""For requests to finish at shutdown."""
_IDLE_SECONDS = 75
"""Longer than proxies keep an idle connection, so that they never send on one that is closing."""
_MAKE_KEY = "openssl rand -hex 32"


@click.command()
@click.argument("app", envvar="PERDURE_APP")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8000, metavar="N", help="8000, or with 0 a free one.")
@click.option("--concurrency", type=click.IntRange(0), metavar="N", help="Runs at once. 0 leaves them to workers.")
@click.option(
    "--proxy",
    "proxies",
    multiple=True,
    envvar="PERDURE_PROXIES",
    metavar="ADDRESS",
    help="An address or network whose X-Forwarded-For and -Proto are believed. Repeatable.",
)
@click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info", show_default=True)
@database_option
def serve(
    app: str,
    host: str,
    port: int,
    concurrency: int | None,
    proxies: tuple[str, ...],
    log_level: str,
    database: str | None,
) -> None:
    """Serve the agents of APP, a file or a module, over HTTP until SIGINT or SIGTERM."""
    if not (find_spec("uvicorn") and find_spec("httptools")):
        raise missing_extra("`perdure serve`", "server")
    trusted = [_network(name) for given in proxies for name in given.replace(",", " ").split()]
    server = _server(app)
    runtime, api = server.runtime, server.api
    note_idle_schedules(app, runtime)
    runtime.database = database or runtime.database
    runtime.concurrency = runtime.concurrency if concurrency is None else concurrency
    if not runtime.concurrency and database_url(runtime.database) == "memory:":
        raise UsageError("No worker can reach a database in memory. Pass --database URL, or drop --concurrency 0.")

    with _listen(host, port, api.settings) as listener:
        start_logging(log_level)
        if runtime.concurrency and not runtime.dispatch:
            prepare_models(runtime, log.info)
        key = None if api.settings.has_identity else secrets.token_urlsafe(32)
        if key:
            api.settings.api_keys, api.link_is_unused = {"operator": key}, True
        _allow_open_files()
        _run(server, listener, trusted, key)


def _server(app: str) -> "Server":
    from perdure.server import Server

    if server := server_of(app):
        return server
    found, own = load(app, as_written=True)
    return Server(own or found.values())


def _network(name: str) -> str:
    try:
        return str(ipaddress.ip_network(name, strict=False))
    except ValueError:
        raise UsageError(f"The proxy {name!r} is not an address or a network. Write it as 10.0.0.0/24.") from None


def _listen(host: str, port: int, settings: "Settings") -> socket.socket:
    try:
        # The address that is checked is the one that is bound, whatever the name resolves to later.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not ipaddress.ip_address(address[0]).is_loopback:
            _check_identity(host, settings)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited, so that no token waits for an ACK
    return listener


def _check_identity(host: str, settings: "Settings") -> None:
    if not settings.has_identity:
        fix = f"Set PERDURE_API_KEY to the output of: {_MAKE_KEY}"  # in an assignment, it would be masked as a secret
        raise UsageError(f"Other machines can reach {host}, and no identity is configured. {fix}")
    for name, key in settings.api_keys.items():
        if len(key) < _KEY_CHARACTERS:
            raise UsageError(
                f"The key of {name!r} could be guessed: it needs {_KEY_CHARACTERS} characters. Make one: {_MAKE_KEY}"
            )


def _allow_open_files() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024 or less."""
    with suppress(ImportError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in 65_536, 10_240:  # macOS refuses more than the second, whatever its hard limit says
            with suppress(ValueError, OSError):
                allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return None


def _announce(server: "Server", listener: socket.socket, key: str | None) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    write(f"Serving {', '.join(server.runtime.programs)} at {url}")
    if key:  # on stdout, apart from the log
        body = shlex.quote(json.dumps({"agent": next(iter(server.runtime.programs), "NAME"), "input": "Hello"}))
        write("No identity is configured, so this launch has a key of its own. To choose one, set PERDURE_API_KEY.")
        write(f"In a browser, once: {url}/login?key={key}")
        write(f"curl -N {url}/runs -H 'Authorization: Bearer {key}' -H 'Accept: text/event-stream' -d {body}")


def _run(server: "Server", listener: socket.socket, proxies: list[str], key: str | None) -> None:
    import uvicorn
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

    class Process(uvicorn.Server):
        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            # Opened here and not by uvicorn, which would report a bad database with a traceback.
            with self.capture_signals():
                async with server:
                    _announce(server, listener, key)
                    await super().serve(sockets)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            log.info("Stopping once requests and running tools have finished. Signal again to stop at once.")
            server.api.streams.drain()  # first, or uvicorn would wait for streams that never end
            await super().shutdown(sockets)

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if self.should_exit:
                os._exit(1)  # its runs go on when their leases end
            self.should_exit = True

    class Connection(HttpToolsProtocol):
        """uvicorn has no deadline for a request's headers, so a client could hold a socket for ever."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._deadline = self.loop.call_later(server.api.settings.body_seconds, transport.abort)

        def data_received(self, data: bytes | memoryview) -> None:
            # Any byte stops uvicorn's timer for an idle connection, even one that begins no request.
            if self._deadline.cancelled() and self.cycle and self.cycle.response_complete:
                self._deadline = self.loop.call_later(server.api.settings.body_seconds, self.transport.abort)
            super().data_received(data)

        def on_headers_complete(self) -> None:
            self._deadline.cancel()
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            super().connection_lost(exc)

    config = uvicorn.Config(
        server,
        http=Connection,
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="warning",  # below that, it logs each WebSocket's URL
        access_log=False,
        server_header=False,
        proxy_headers=bool(proxies),
        forwarded_allow_ips=proxies,
        ws_max_size=server.api.settings.body_bytes,
        ws_per_message_deflate=False,  # a compressor for each socket outweighs all else that it holds
        backlog=4_096,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_REQUEST_SECONDS,
    )
    Process(config).run([listener])
    log.info("Stopped.")
    timer = threading.Timer(3, os._exit, [0])  # after exit handlers. Python would wait for ever for a tool's thread.
    timer.daemon = True
    timer.start()
