"""Installing with pip, from a git URL and so through a wheel, and using it away from the checkout and ComfyUI."""

import os
import subprocess
import sys

import checkout
import pytest


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source = checkout.copy(checkout.files(), tmp_path_factory.mktemp("source"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *step], cwd=source, check=True)
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, f"git+{source.as_uri()}"]
    subprocess.run(pip, check=True)
    return site


def test_it_installs_every_source_file_and_no_test(site):
    package = site / "int8_attention"
    installed = {path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file()}
    trainer = {"bench/quality/footage.py", "bench/quality/training.py"}
    assert installed - trainer == set(checkout.archived()) - {"LICENSE", "README.md", "pyproject.toml"}
    assert {"kernel/py.typed", "kernel/metadata.json", *trainer} <= installed


def test_the_command_runs_the_main_job(site, tmp_path):
    (command,) = site.glob("bin/int8-attention*")
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    arguments = ["benchmark", "smoke", "--peers", "--variants", "fast", "--rounds", "1"]
    printed = subprocess.check_output([command, *arguments], cwd=tmp_path, env=environment, text=True)
    (record,) = site.glob("int8_attention-*.dist-info")
    assert f"int8-attention {record.stem.split('-')[1]}," in printed and printed.endswith("PASS\n")
