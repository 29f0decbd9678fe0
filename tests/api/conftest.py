"""Only `door` and `door_process` know what serves the API. Tests of the ASGI server alone are in test_asgi.py."""

from contextlib import ExitStack, contextmanager

import pytest

from perdure import Runtime
from perdure.server import Quota, Server
from tests.api.shop import PROGRAMS
from tests.api.site import Site
from tests.serving import IDENTITY, ServerProcess, serve

UNLIMITED = Quota(**dict.fromkeys(Quota.__dataclass_fields__))


@pytest.fixture
def door():
    """A function from a runtime and settings to a context manager that gives a URL."""
    return lambda runtime, **settings: serve(Server(runtime, **settings))


@pytest.fixture
def door_process(shared_database):
    """Starts a process that serves the shop."""

    @contextmanager
    def start(**variables):
        with ServerProcess("tests.api.shop:server", PERDURE_DATABASE_URL=shared_database, **variables) as process:
            yield process

    return start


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
