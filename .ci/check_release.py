"""Refuse a release whose tag is not its version, or that lacks the owner's values. Needs Python 3.11."""

import sys
from pathlib import Path

import tomllib

settings = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
project, tag = settings["project"], sys.argv[1]
problems = []
if tag != f"v{project['version']}":
    problems.append(f"The tag is {tag}, and pyproject.toml has version {project['version']}.")
if not settings["tool"]["comfy"]["PublisherId"]:
    problems.append("Set PublisherId under [tool.comfy] in pyproject.toml.")
if not project.get("urls", {}).get("Repository"):
    problems.append("Set Repository under [project.urls] in pyproject.toml.")
sys.exit("\n".join(problems) or 0)
