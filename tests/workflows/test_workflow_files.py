"""What a shared workflow must carry. tests/web loads and runs them."""

import itertools
import json
import re

import pytest
from host.comfyui import ROOT

PATHS = sorted((ROOT / "workflows").glob("*.json"))
TITLE_HEIGHT = 30


@pytest.fixture(params=PATHS, ids=lambda path: path.stem)
def workflow(request):
    return json.loads(request.param.read_text("utf-8"))


def edges(node):
    (x, y), (width, height) = node["pos"], node["size"]
    return x, y - TITLE_HEIGHT, x + width, y + height


def test_each_has_a_thumbnail():
    assert len(PATHS) >= 13
    assert all(path.with_suffix(".jpg").read_bytes().startswith(b"\xff\xd8") for path in PATHS)


def test_manager_can_tell_which_pack_to_install(workflow):
    name = re.search(r'^name = "(.*)"', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)[1]
    packs = {(node["type"].startswith("Int8"), node["properties"].get("cnr_id")) for node in workflow["nodes"]}
    assert {pack for ours, pack in packs if ours} == {name}


def test_every_model_file_has_a_link_on_its_loader_and_in_the_note(workflow):
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    for node in workflow["nodes"]:
        files = [value for value in node.get("widgets_values", []) if str(value).endswith(".safetensors")]
        models = node["properties"].get("models", [])
        assert [model["name"] for model in models] == files
        assert all(model["url"].endswith(model["name"]) and model["url"] in note for model in models)


def test_nodes_stand_apart_and_inside_groups(workflow):
    for a, b in itertools.combinations(map(edges, workflow["nodes"]), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    groups = [group["bounding"] for group in workflow["groups"]]
    for left, top, right, bottom in (edges(node) for node in workflow["nodes"] if node["type"] != "MarkdownNote"):
        assert any(x <= left and y <= top and right <= x + w and bottom <= y + h for x, y, w, h in groups)


def test_it_opens_with_its_note_in_view_and_large_enough_to_read(workflow):
    (note,) = (node for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    view = workflow["extra"]["ds"]
    left, top, right, bottom = ((edge + view["offset"][i % 2]) * view["scale"] for i, edge in enumerate(edges(note)))
    assert workflow["extra"]["int8_template"] and view["scale"] >= 0.8
    assert left > 60 and top > 60 and right < 1366 and bottom < 700


@pytest.mark.parametrize(
    "path", [path for path in PATHS if path.stem.endswith(("_i2v", "_edit", "_stock"))], ids=lambda p: p.stem
)
def test_the_input_image_and_the_result_are_on_a_laptops_screen(path):
    kinds = ("Int8TimingReport", "Int8Compare") if "stock" in path.stem else ("LoadImage", "SaveImage", "SaveVideo")
    workflow = json.loads(path.read_text("utf-8"))
    view = workflow["extra"]["ds"]
    shown = [node for node in workflow["nodes"] if node["type"] in kinds]
    ends = [[(edges(node)[2 + i] + view["offset"][i]) * view["scale"] for i in (0, 1)] for node in shown]
    assert len(shown) == 2 and all(right < 1366 and bottom < 700 for right, bottom in ends)
