import importlib.util
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent

# With the checkout on the path, our nodes/ would hide ComfyUI's nodes.py.
sys.path[:] = [str(TESTS), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]

spec = importlib.util.spec_from_file_location("int8_attention", ROOT / "__init__.py")
sys.modules["int8_attention"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["int8_attention"])

from host import comfyui, models  # noqa: E402
from host.fixtures import server, server_base  # noqa: E402, F401

# Torch lists these once. Listed while a test has our function in SDPA's place, SDPA would be missing in later tests.
torch.overrides.get_overridable_functions()

# They start browsers, servers, compilers or other processes. Run last, one of them would leave the other cores idle.
SLOW_FIRST = ("web/", "kernel/test_compile", "delivery/", "nodes/sampling/test_attention_compiled")


def pytest_addoption(parser):
    parser.addoption("--release", action="store_true", help="run the full matrices, and fail without ComfyUI")


def pytest_configure(config):
    if config.getoption("release") and comfyui.find() is None:
        raise pytest.UsageError("A release must pass the node tests, and ComfyUI was not found: set COMFYUI_PATH.")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def rank(item):
        return [not item.nodeid.startswith(f"tests/{start}") for start in SLOW_FIRST]

    items.sort(key=rank)
    if config.getoption("loadgroup", False):
        # A worker takes whole files, and one takes all that need a server, so that each server starts once.
        served = {item.path for item in items if "server_base" in item.fixturenames}
        for item in items:
            item.add_marker(pytest.mark.xdist_group("server" if item.path in served else item.location[0]))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    if comfyui.find() is None:
        pytest.skip("ComfyUI was not found: set COMFYUI_PATH")
    return comfyui.load(tmp_path_factory.mktemp("comfy"))


@pytest.fixture(scope="session")
def flux(comfy):
    return models.tiny("flux")


@pytest.fixture(scope="session")
def wan(comfy):
    return models.tiny("wan")


@pytest.fixture(scope="session")
def sd15(comfy):
    return models.tiny("sd15")
