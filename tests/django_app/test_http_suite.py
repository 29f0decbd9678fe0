"""The HTTP suite with Django as its door. scripts/django_matrix.py adds Schemathesis, other releases and Wagtail."""

import os
import subprocess
import sys

import pytest

from tests.django_app.manage import ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_the_http_suite_passes(server, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    ignored = "--ignore=tests/api/test_asgi.py", "--ignore=tests/api/test_schema.py"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path}", "tests/api", *ignored],
        cwd=ROOT,
        env=inherited | {"PERDURE_TEST_DOOR": server},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
