"""A real ComfyUI server on loopback, on the CPU, with the pack and tiny models."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from . import comfyui

HERE = Path(__file__).resolve().parent
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent)}  # the stand-in nodes import this package
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def prepare(base):
    """Installs the pack and the stand-in nodes under a base directory, and writes the tiny models."""
    if comfyui.find() is None or find_spec("comfyui_frontend_package") is None:
        pytest.skip("needs ComfyUI with its web front end: set COMFYUI_PATH and install its requirements")
    packs = base / "custom_nodes"
    pack = packs / "int8-attention"
    shutil.copytree(comfyui.ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__", "*venv"))
    for name in ("conditioning_node.py", "stand_in_nodes.py"):
        shutil.copy(HERE / name, packs)
    subprocess.run([sys.executable, HERE / "models.py", base / "models" / "diffusion_models"], check=True)
    return base


@contextmanager
def serve(base, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, comfyui.find() / "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--base-directory", base, "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
    command += ["--use-pytorch-cross-attention", *flags]
    log = base / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | ENVIRONMENT)
    try:
        wait_for(lambda: process.poll() is not None or b"To see the GUI" in log.read_bytes(), "ComfyUI to start")
        assert process.poll() is None, log.read_text(errors="replace")
        yield Server(f"http://127.0.0.1:{port}", base, log)
    finally:
        process.kill()
        process.wait()


class Server:
    def __init__(self, url, base, log):
        self.url = url
        self.base = base
        self.log = log

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with OPENER.open(urllib.request.Request(self.url + path, data), timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path}: {error.code} {error.read().decode()}") from None

    def queue(self, prompt):
        answer = self.request("/prompt", {"prompt": prompt})
        assert not answer["node_errors"]
        return answer["prompt_id"]

    def result(self, prompt_id):
        return wait_for(lambda: self.request(f"/history/{prompt_id}").get(prompt_id), "the prompt to end")

    def run(self, prompt):
        """The prompt's id, and the `ui` outputs by node."""
        prompt_id = self.queue(prompt)
        result = self.result(prompt_id)
        assert result["status"]["status_str"] == "success", result["status"]["messages"][-1]
        return prompt_id, result["outputs"]
