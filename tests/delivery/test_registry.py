"""The archive that the Comfy Registry scans and ComfyUI Manager installs."""

import os
import re
import shutil
import subprocess
import sys

import checkout
import pytest
from checkout import ROOT
from host.server import serve

# One hit, in a comment or in Markdown too, holds a version back for manual review. Each rule has a line that breaks it.
FLAGGED = {
    r"\bos\.environ|\bgetenv\b|\bimport environ\b": "os.environ['HOME']",
    r"subprocess|\bos\.(system|popen|spawn|exec)|multiprocessing": "import subprocess",
    r"importlib|__import__": "from importlib import metadata",
    r"\b(eval|exec)\s*\(|new Function\(": "exec (text)",
    r"\burllib\b|\bhttp\.client|\b(import|from) (socket|requests|aiohttp|httpx)\b": "import requests",
    r"\bfetch\(|XMLHttpRequest|new WebSocket|sendBeacon": "await fetch(url)",
    r"\.bind\(": "handler.bind(this)",
    r"\bpickle\b|\bmarshal\b|b64decode": "base64.b64decode(text)",
}


@pytest.mark.parametrize(("pattern", "example"), FLAGGED.items())
def test_shipped_files_have_no_flagged_pattern(pattern, example):
    assert re.search(pattern, example)
    hits = [
        f"{name}:{number}: {line.strip()}"
        for name in checkout.archived()
        if not name.endswith((".jpg", ".png"))
        for number, line in enumerate((ROOT / name).read_text(encoding="utf-8").splitlines(), 1)
        if re.search(pattern, line)
    ]
    assert hits == []


def test_the_archive_holds_the_product_and_nothing_that_manager_would_run():
    top_level = {name.split("/")[0] for name in checkout.archived()}
    folders = {"bench", "kernel", "nodes", "web", "workflows"}
    assert top_level == folders | {"__init__.py", "LICENSE", "README.md", "pyproject.toml"}
    assert not [name for name in checkout.archived() if re.match("bench/(comfyui|quality/(training|footage))", name)]


def test_the_archives_command_opens_quality_results(tmp_path):
    pack = checkout.copy(checkout.archived(), tmp_path / "pack")
    stored = ROOT / "tests" / "delivery" / "releases" / "0.2.0" / "quality.json"
    subprocess.run([sys.executable, pack / "bench", "report", stored, "--output", tmp_path], check=True)
    assert "| int8-balanced |" in (tmp_path / "quality.md").read_text()


def test_the_archive_samples_under_any_folder_name(server_base, tmp_path):
    packs = tmp_path / "custom_nodes"
    checkout.copy(checkout.archived(), packs / "Renamed pack-é.v2")
    shutil.copy(server_base / "custom_nodes" / "conditioning_node.py", packs)
    shutil.copytree(server_base / "models", tmp_path / "models")
    sampling = {"seed": 0, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    links = {"model": ["timer", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    graph = {
        "loader": ("UNETLoader", {"unet_name": "tiny_flux.safetensors", "weight_dtype": "default"}),
        "int8": (
            "Int8Attention",
            {"model": ["loader", 0], "precision": "fast", "min_tokens": 0, "engine": "reference"},
        ),
        "timer": ("Int8StepTimer", {"model": ["int8", 0]}),
        "text": ("RandomConditioning", {"tokens": 8, "width": 4096, "seed": 0}),
        "empty": ("EmptySD3LatentImage", {"width": 128, "height": 128, "batch_size": 1}),
        "sampler": ("KSampler", sampling | links),
        "report": ("Int8TimingReport", {"latent": ["sampler", 0], "timing": ["timer", 1]}),
        "check": ("Int8Benchmark", {"shapes": "smoke", "dtype": "bf16", "seconds": 1}),
    }
    with serve(tmp_path) as server:
        _, shown = server.run({key: {"class_type": node, "inputs": inputs} for key, (node, inputs) in graph.items()})
    assert re.search(r"int8_calls\W+8\b", str(shown["report"]))
    assert shown["check"]["int8_benchmark"][0]["title"].startswith("INT8 cannot run here")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the release check needs tomllib")
def test_a_release_needs_its_tag_and_the_owners_values(tmp_path):
    def check(settings, tag):
        (tmp_path / "pyproject.toml").write_text(f'[project]\nversion = "1.2.3"\n{settings}')
        command = [sys.executable, ROOT / ".ci" / "check_release.py", tag]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    refused = check('[tool.comfy]\nPublisherId = ""', "v1.2.4")
    assert refused.returncode == 1
    assert all(word in refused.stderr for word in ("v1.2.4", "PublisherId", "Repository"))
    assert check('urls.Repository = "somewhere"\n[tool.comfy]\nPublisherId = "someone"', "v1.2.3").returncode == 0


def test_a_release_fails_without_comfyui(tmp_path):
    assert "bash .ci/run --release" in (ROOT / ".github" / "workflows" / "publish.yml").read_text("utf-8")
    command = [sys.executable, "-m", "pytest", "--release", "tests/delivery/test_imports.py"]
    environment = os.environ | {"COMFYUI_PATH": str(tmp_path)}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode != 0 and "ComfyUI was not found" in run.stderr
