"""Run the HTTP suite and tests/django_app on the oldest and newest Django, with and without Wagtail.

    python scripts/django_matrix.py [--django 4.2] [--wagtail no] [--door uvicorn] [-- pytest arguments]

Each row has its own `.venv-django-*`. The newest Django needs Python 3.12 or later: pass --python if this one is older.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from own_uv import ROOT, uv

DJANGO = {"4.2": "django~=4.2.0", "newest": "django>=6"}
TOOLS = "djangorestframework gunicorn httpx pytest-asyncio pytest-django pytest-timeout pytest-xdist schemathesis"
DOORS = ["gunicorn", "uvicorn"]
SUITE = ["tests/api", "--ignore=tests/api/test_asgi.py"]
OTHERS = ["tests/django_app", "--ignore=tests/django_app/test_http_suite.py"]


def install(python: str, django: str, wagtail: bool) -> Path:
    """Make or update an environment, and return its Python."""
    folder = ROOT / f".venv-django-{django}{'-wagtail' * wagtail}"
    inner = folder / "bin" / "python"
    if not inner.exists():
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    pip = [uv(), "pip", "install", "--system-certs", "--python", inner]
    wanted = [DJANGO[django], *["wagtail"] * wagtail, *TOOLS.split(), "--editable", ".[all]"]
    if subprocess.call([*pip, "--quiet", "--upgrade", *wanted], cwd=ROOT):
        sys.exit(f"Django {django} could not be installed. Mend what is reported above, or delete {folder.name}.")
    return inner


def versions(python: Path, wagtail: bool) -> str:
    source = "import platform, django; print('Python', platform.python_version(), 'Django', django.__version__)"
    source += "; import wagtail; print('Wagtail', wagtail.__version__)" * wagtail
    return " ".join(subprocess.check_output([python, "-c", source], text=True).split())


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--django", nargs="+", choices=DJANGO, default=[*DJANGO])
    parser.add_argument("--wagtail", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parts = [*DOORS, "none"]
    parser.add_argument("--door", nargs="*", choices=parts, default=parts, help="`none` is tests/django_app")
    parser.add_argument("--python", help="for the newest Django")
    parser.add_argument("pytest", nargs="*", help="arguments for pytest")
    options = parser.parse_args()
    recent = options.python or (sys.executable if sys.version_info >= (3, 12) else None)
    recent = recent or shutil.which("python3.13") or shutil.which("python3.12")
    if "newest" in options.django and not recent:
        return "The newest Django needs Python 3.12 or later. Name one with --python, or pass --django 4.2."

    results = {}
    for django, wagtail in itertools.product(options.django, [answer == "yes" for answer in options.wagtail]):
        python = install(recent if django == "newest" else sys.executable, django, wagtail)
        for door in options.door:
            name = f"{versions(python, wagtail)}: {f'tests/api under {door}' if door in DOORS else OTHERS[0]}"
            print(f"== {name}", flush=True)
            variables = {"PERDURE_TEST_DOOR": door if door in DOORS else "", "PERDURE_TEST_WAGTAIL": "1" * wagtail}
            command = [python, "-m", "pytest", "-q", "-rfEs", *(SUITE if door in DOORS else OTHERS), *options.pytest]
            results[name] = not subprocess.call(command, cwd=ROOT, env=os.environ | variables)
    for name, passed in results.items():
        print("passed" if passed else "FAILED", name)
    return None if all(results.values()) else "Some rows failed."


if __name__ == "__main__":
    sys.exit(main())
