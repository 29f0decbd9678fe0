import pytest

from tests.django_app.manage import Project

collect_ignore = ["project"]  # its tests need Django's settings, which this process never has


@pytest.fixture
def project(tmp_path):
    """The test project on an SQLite file of its own, not yet migrated."""
    return Project(tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def any_project(request, tmp_path):
    """The same, on each kind of database."""
    return Project(tmp_path, database=request.getfixturevalue("postgres_url") if request.param == "postgres" else None)
