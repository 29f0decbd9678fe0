from pathlib import Path

import pytest

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(params=["sqlite"])
def shared_database(request, tmp_path):
    """The URL of an empty database that several runtimes and processes can share."""
    return f"sqlite:///{tmp_path}/perdure.db"


@pytest.fixture(params=["memory", "sqlite"])
def database(request, tmp_path):
    """The URL of an empty database of each kind."""
    return "memory:" if request.param == "memory" else f"sqlite:///{tmp_path}/perdure.db"


@pytest.fixture
def data():
    """The folder of outside data, which is kept beside the repository."""
    if not DATA.is_dir():
        pytest.skip("the outside data is not here")
    return DATA
