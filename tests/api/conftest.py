"""Only `door` and `door_process` know what serves the API. Tests of the ASGI server alone are in test_asgi.py.

With PERDURE_TEST_DOOR set to `gunicorn` or `uvicorn`, Django serves it under that.
"""

import os
from contextlib import ExitStack
from functools import partial

import pytest

from perdure import Runtime
from perdure.server import Quota, Server
from tests.api.shop import PROGRAMS
from tests.api.site import Site
from tests.serving import IDENTITY, ServerProcess, serve

UNLIMITED = Quota(**dict.fromkeys(Quota.__dataclass_fields__))
DJANGO_UNDER = os.environ.get("PERDURE_TEST_DOOR")


@pytest.fixture
def door(request):
    """A function from a runtime and settings to a context manager that gives a URL."""
    if DJANGO_UNDER:
        from tests.api import django_door

        return django_door.door(DJANGO_UNDER, request)
    return lambda runtime, **settings: serve(Server(runtime, **settings))


@pytest.fixture
def door_process(shared_database, tmp_path):
    """Starts a process that serves the shop."""
    if DJANGO_UNDER:
        from tests.api import django_door

        return partial(django_door.process, DJANGO_UNDER, tmp_path, shared_database)
    return partial(ServerProcess, "tests.api.shop:server", PERDURE_DATABASE_URL=shared_database)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_site(door, stack, tmp_path):
    def open_site(programs=PROGRAMS, database=f"sqlite:///{tmp_path}/perdure.db", concurrency=100, **settings):
        runtime = Runtime(programs, database=database, concurrency=concurrency)
        url = stack.enter_context(door(runtime, **IDENTITY | {"quota": UNLIMITED} | settings))
        return stack.enter_context(Site(url))

    return open_site


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture
def each_store(shared_database, open_site):
    """A site on SQLite, and one on PostgreSQL."""
    return open_site(database=shared_database)


@pytest.fixture
def gate(tmp_path):
    """A run given `slow {gate}` says "Hel", and goes on once this file exists."""
    return tmp_path / "gate"


@pytest.fixture
def slow(gate, stack):
    yield f"slow {gate}"
    gate.touch()  # or shutdown would wait for the run
