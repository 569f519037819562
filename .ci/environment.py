"""The virtual environment in .venv that the demo and the tests run in. Needs only the standard library."""

from __future__ import annotations  # So that an old Python reaches the message about its version.

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
PYTHON = FOLDER / ("Scripts/python.exe" if WINDOWS else "bin/python")
TORCH = "torch==2.14.1"
# On Windows, the default index has only the CPU build of torch.
TORCH_INDEX = ["--index-url", "https://download.pytorch.org/whl/cu130"] if WINDOWS else []


def create() -> None:
    """Make the environment, with torch and numpy. A run that was interrupted is picked up where it stopped."""
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"Python 3.10 or later is needed, and this is {sys.version.split()[0]}.")
    if not any(PYTHON.parent.glob("pip*")):
        print(f"Setting up {FOLDER}. Torch is a download of several GB, and is needed only once.", flush=True)
        venv.create(FOLDER, with_pip=True, symlinks=not WINDOWS)
    install(TORCH, *TORCH_INDEX)
    install("numpy")


def install(*arguments: str | Path) -> None:
    # Few of the installed modules are ever imported, and those are compiled then.
    command = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check", *arguments]
    if subprocess.call(command):
        sys.exit(f"pip could not install {' '.join(map(str, arguments))}: its message is above.")
