"""Set up `.venv` and the servers, then check formatting, lint, types and layers, and run the tests.

    python scripts/test.py [pytest arguments]

It needs only Python and pip. A test whose server cannot be had is skipped, or with CI=true fails.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from own_uv import ROOT, uv

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
VERSIONS = ROOT / "scripts" / "versions.txt"
CHECKS = "ruff format --check .", "ruff check .", "mypy --strict src", "lint-imports"


def succeeds(*command: object) -> bool:
    path = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    # uv compiles no bytecode, so with this variable set each process that a test starts would compile all it imports.
    environment = os.environ | {"PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    return not subprocess.call([str(word) for word in command], cwd=ROOT, env=environment)


def install() -> bool:
    """With uv, which takes seconds where pip takes minutes."""
    if not PYTHON.exists() and not succeeds(uv(), "venv", "--quiet", "--python", sys.executable, VENV):
        return False
    wanted = "--requirements=pyproject.toml", "--all-extras", "--group=dev", "--editable=."
    versions = f"--constraints={VERSIONS}" if VERSIONS.exists() else "--upgrade"
    if not succeeds(uv(), "pip", "install", "--quiet", "--system-certs", "--python", PYTHON, versions, *wanted):
        return False
    if not VERSIONS.exists():
        VERSIONS.write_bytes(
            subprocess.check_output([uv(), "pip", "freeze", "--quiet", "--exclude-editable", "--python", PYTHON])
        )
    return True


def main() -> str | None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything has checked
        return "Perdure needs Python 3.11 or newer."
    print("== installing into .venv", flush=True)
    if not install():
        return "The installation failed."
    succeeds(PYTHON, "-m", "tests.services")  # if this fails, each test that needs a server says so

    failed = []
    with ThreadPoolExecutor(1) as pool:
        if os.environ.get("CI"):  # elsewhere a test fetches what it needs, so that running a few fetches little
            pool.submit(succeeds, PYTHON, "-m", "tests.downloads")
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
