"""Set up `.venv` and the servers, then check formatting, lint, types and layers, and run the tests.

    python scripts/test.py [pytest arguments]

It needs only Python and pip. A test whose server cannot be had is skipped, or with CI=true fails.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
CHECKS = "ruff format --check .", "ruff check .", "mypy --strict src", "lint-imports"


def succeeds(*command: object) -> bool:
    path = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    return not subprocess.call([str(word) for word in command], cwd=ROOT, env=os.environ | {"PATH": path})


def install() -> bool:
    import tomllib

    text = (ROOT / "pyproject.toml").read_text()
    config, stamp = tomllib.loads(text), VENV / "installed-pyproject.toml"
    project = config["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values(), config["dependency-groups"]["dev"]
    wanted = [item for items in lists for item in items if not item.startswith("perdure[")]
    if not stamp.exists() or stamp.read_text() != text:  # building the project is slow, and needs the network
        wanted += ["--editable", "."]

    # Debian's Python makes no environment with pip in it until python3-venv is installed.
    without_pip = [] if find_spec("ensurepip") else ["--without-pip"]
    if not PYTHON.exists() and not succeeds(sys.executable, "-m", "venv", *without_pip, VENV):
        return False
    own_pip = (PYTHON.parent / "pip").exists()
    pip = [PYTHON, "-m", "pip"] if own_pip else [sys.executable, "-m", "pip", "--python", PYTHON]
    if installed := succeeds(*pip, "install", "--quiet", "--disable-pip-version-check", *wanted):
        stamp.write_text(text)
    return installed


def main() -> str | None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything has checked
        return "Perdure needs Python 3.11 or newer."
    print("== installing into .venv", flush=True)
    if not install():
        return "The installation failed."
    succeeds(PYTHON, "-m", "tests.services")  # if this fails, each test that needs a server says so

    failed = []
    for check in CHECKS:
        print(f"== {check}", flush=True)
        if not succeeds(*check.split()):
            failed.append(check)
    print("== pytest", flush=True)
    processes = min((os.cpu_count() or 1) + 1, 8)  # many tests wait on a server or a lease
    if not succeeds("pytest", "-q", "-rfEs", f"--numprocesses={processes}", "--dist=worksteal", *sys.argv[1:]):
        sys.exit(1)
    return f"The tests passed, but these checks failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
