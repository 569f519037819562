import json

import pytest
from host.comfyui import ROOT
from host.server import serve
from PIL import Image


# While Playwright runs, this thread has an event loop, and asyncio.run fails in other modules' tests.
@pytest.fixture(scope="module")
def browser():
    from host.editor import launch
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = launch(playwright)
        if not chromium:
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield chromium
        chromium.close()


@pytest.fixture(scope="session", autouse=True)
def model_files(server_base):
    """Validation and the template browser only ask that a model file exists. ComfyUI comes with the image."""
    (server_base / "input").mkdir(exist_ok=True)
    Image.new("RGB", (64, 64)).save(server_base / "input" / "example.png")
    for workflow in (ROOT / "workflows").glob("*.json"):
        for node in json.loads(workflow.read_text("utf-8"))["nodes"]:
            for model in node["properties"].get("models", []):
                path = server_base / "models" / model["directory"] / model["name"]
                path.parent.mkdir(exist_ok=True)
                path.touch()


@pytest.fixture(scope="session")
def newer_server(server_base):
    from host.editor import NEWER_FRONT_END

    if not NEWER_FRONT_END.is_dir():
        pytest.skip("needs the newer front end, which .ci/test.py installs")
    with serve(server_base, "--front-end-root", NEWER_FRONT_END, "--cache-lru", "100") as running:
        yield running
