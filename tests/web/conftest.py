import itertools
import json

import pytest
from host import switch
from host.comfyui import ROOT
from host.server import serve
from PIL import Image

from .windows import ONE_OF_EACH, WINDOWS

TABS = itertools.count(1000)


# While Playwright runs, this thread has an event loop, and asyncio.run fails in other folders' tests.
@pytest.fixture(scope="package")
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


@pytest.fixture(scope="package", params=WINDOWS)
def window(browser, request):
    from host.editor import Editor

    if request.param not in ONE_OF_EACH and not request.config.getoption("release"):
        pytest.skip("the other two pairings of front end and renderer run with --release")
    server = request.getfixturevalue("server" if "pinned" in request.param else "newer_server")
    server.request("/settings", switch.settings(Engine="reference"))
    window = Editor(browser, server, vue="vue" in request.param)
    window.name = request.param
    yield window
    window.context.close()
    server.request("/settings", switch.settings())


@pytest.fixture
def editor(window):
    window.tab = f"tab{next(TABS)}"
    window.page.set_viewport_size({"width": 1600, "height": 900})  # the test before may have ended on a smaller one
    window.clear(window.tab)
    window.errors.clear()
    yield window
    assert window.errors == []
