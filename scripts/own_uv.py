"""The uv that every script uses. It is the checkout's own, since the machine's may be missing or too old."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def uv() -> Path:
    folder = ROOT / ".tools" / "uv"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "uv"]
    if not (folder / "bin" / "uv").exists() and subprocess.call(install):
        sys.exit("uv could not be installed. Mend what is reported above, or use a Python that has pip.")
    return folder / "bin" / "uv"
