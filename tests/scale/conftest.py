import pytest

from perdure.testing import Clock
from tests.world import Gate, Ledger, Processes


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def processes(postgres_url):
    """It asks for the database so that the processes end before that is dropped."""
    processes = Processes()
    yield processes
    processes.close()
