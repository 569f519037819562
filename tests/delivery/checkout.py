"""The files that each way of installing takes from the working tree."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def files(*options):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    listed = subprocess.check_output(["git", "ls-files", "-z", *options], cwd=ROOT, encoding="utf-8")
    return sorted(name for name in listed.split("\0") if (ROOT / name).is_file())


def archived():
    """What `comfy node pack` zips: the tracked files, less .comfyignore."""
    ignored = files("--cached", "--ignored", "--exclude-from=.comfyignore")
    return [name for name in files() if name not in ignored]


def copy(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder
