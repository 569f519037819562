"""Lay kernel/ out in a new folder as the project that Hugging Face's kernel-builder builds and uploads."""

import argparse
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Kernel-builder writes its own metadata and op namespace.
LEFT_OUT = shutil.ignore_patterns("metadata.json", "_ops.py", "__pycache__")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo_id", help="the Hub repository, as OWNER/NAME")
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()
if not re.fullmatch(r"[\w.-]+/[\w.-]+", arguments.repo_id):
    parser.error(f"{arguments.repo_id!r} is not of the form OWNER/NAME")
if arguments.folder.exists():
    parser.error(f"{arguments.folder} exists already")

shutil.copytree(ROOT / ".ci" / "hub", arguments.folder)
shutil.copytree(ROOT / "kernel", arguments.folder / "torch-ext" / "int8_attention", ignore=LEFT_OUT)
shutil.copy(ROOT / "LICENSE", arguments.folder)
with (arguments.folder / "build.toml").open("a", encoding="utf-8", newline="\n") as build:
    build.write(f'\n[general.hub]\nrepo-id = "{arguments.repo_id}"\n')
