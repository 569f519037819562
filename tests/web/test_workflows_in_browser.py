"""Each shipped workflow loads as saved, validates, and runs with tiny models standing in."""

import json

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host.comfyui import ROOT
from host.editor import Editor, expect

WORKFLOWS = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted((ROOT / "workflows").glob("*.json"))}
WITH_MODELS = [name for name in WORKFLOWS if name != "int8_check_your_card"]


@pytest.fixture(scope="module")
def editor(browser, server):
    # Validation only asks that a model file exists.
    for workflow in WORKFLOWS.values():
        for model in (model for node in workflow["nodes"] for model in node["properties"].get("models", [])):
            path = server.base / "models" / model["directory"] / model["name"]
            path.parent.mkdir(exist_ok=True)
            path.touch()
    editor = Editor(browser, server)
    yield editor
    assert editor.errors == []


def with_stand_ins(prompt):
    """The same graph on a tiny model, at a tiny size, with INT8 on the reference engine."""
    kinds = {node["class_type"] for node in prompt.values()}
    family = "wan" if "CreateVideo" in kinds else "sd15" if "CheckpointLoaderSimple" in kinds else "flux"
    loader = "UNETLoader", {"unet_name": f"tiny_{family}.safetensors", "weight_dtype": "default"}
    text = "RandomConditioning", {"tokens": 16, "width": 768 if family == "sd15" else 4096, "seed": 0}
    replacements = {"UNETLoader": loader, "CheckpointLoaderSimple": loader, "CLIPTextEncode": text}
    smaller = {"width": 64, "height": 64, "length": 5, "steps": 3, "engine": "reference"}
    for node in prompt.values():
        inputs = node["inputs"]
        if node["class_type"] in replacements:
            node["class_type"], node["inputs"] = replacements[node["class_type"]]
        elif node["class_type"] == "VAEDecode":
            node["class_type"], node["inputs"] = "StandInDecode", {"samples": inputs["samples"]}
        else:
            inputs.update({key: smaller[key] for key in smaller.keys() & inputs if not isinstance(inputs[key], list)})
    return prompt


def test_the_template_browser_lists_each_with_its_thumbnail(editor):
    editor.page.get_by_role("button", name="Templates").first.click()
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text("int8-attention", exact=True).first.click()
    for name in WORKFLOWS:
        thumbnail = dialog.locator(f"img[alt={name}]").first
        thumbnail.scroll_into_view_if_needed()
        expect(thumbnail).to_have_js_property("naturalWidth", 512)
    dialog.get_by_text("int8_sdxl").click()
    editor.page.wait_for_function("app.graph.nodes.some((node) => node.type === 'Int8Attention')")


@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_loads_as_saved_and_validates(editor, server, name):
    editor.load(WORKFLOWS[name], name)
    workflow, prompt = editor.export()
    assert editor.page.evaluate("app.graph.nodes.filter((node) => !LiteGraph.registered_node_types[node.type])") == []

    def widgets(graph):
        return {node["id"]: node.get("widgets_values") for node in graph["nodes"]}

    assert widgets(workflow) == widgets(WORKFLOWS[name])
    assert len(workflow["links"]) == len(WORKFLOWS[name]["links"])
    known = server.request("/object_info")
    for node in prompt.values():
        core = known[node["class_type"]]["python_module"].split(".")[0] in ("nodes", "comfy_extras")
        assert core != node["class_type"].startswith("Int8")
    if name in WITH_MODELS:
        # The server accepts it, and gets as far as the first empty model file.
        _, failure = server.result(server.queue(prompt))["status"]["messages"][-1]
        assert "Loader" in failure["node_type"]


@pytest.mark.parametrize("name", WITH_MODELS)
def test_it_runs_on_a_tiny_model(editor, server, name):
    editor.load(WORKFLOWS[name], name)
    prompt = with_stand_ins(editor.export()[1])
    _, outputs = server.run(prompt)
    shown = {prompt[node]["class_type"]: output for node, output in outputs.items()}
    assert any(output.get("images") for output in shown.values())
    if name == "int8_calibration":
        assert len(shown["Int8Calibrate"]["int8_calibration"][0]["sigmas"]) == 3
        return
    runs = json.loads(shown["Int8TimingReport"]["int8_report"][0]["json"])["runs"]
    assert runs[-1]["routing"]["int8_calls"] > 0
    if name == "int8_against_stock":
        assert runs[0]["routing"] is None and runs[0]["seed"] == runs[1]["seed"]
        assert 0 < float(dict(shown["Int8Compare"]["int8_compare"][0]["rows"])["Maximum difference"]) < 0.1


def test_the_card_check_runs_as_it_is(editor):
    editor.load(WORKFLOWS["int8_check_your_card"])
    editor.run()
    panel = editor.panel("int8_benchmark")
    expect(panel.locator("header.int8-warning")).to_contain_text("INT8 cannot run here")
    expect(panel).not_to_contain_text("PASS")
    assert json.loads(editor.copied(panel, "Copy as JSON"))["version"] == 1


def test_every_node_has_a_help_page_that_the_server_serves(editor, server):
    nodes = [name for name in server.request("/object_info") if name.startswith("Int8")]
    pages = [editor.page.request.get(f"{server.url}/extensions/int8-attention/docs/{name}.md") for name in nodes]
    assert len(nodes) >= 7 and [page.url for page in pages if not page.ok] == []
