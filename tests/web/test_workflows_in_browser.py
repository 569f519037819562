"""Each shipped workflow loads as saved, validates, and runs with tiny models standing in."""

import json
import re

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host.comfyui import ROOT
from host.editor import expect
from host.tiny_prompt import shrink

from .windows import in_one_window

WORKFLOWS = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted((ROOT / "workflows").glob("*.json"))}
FAMILIES = {
    **dict.fromkeys(["int8_against_stock", "int8_calibration", "int8_z_image_turbo"], "zimage"),
    **dict.fromkeys(["int8_video_against_stock", "int8_wan_video"], "wan_t2v"),
    "int8_flux_dev": "kontext",
    "int8_flux2": "flux2",
    "int8_ltx2_3_i2v": "ltx2",
    "int8_minimax_h3_i2v": "h3",
    "int8_qwen_image_edit": "qwen_edit",
    "int8_sdxl": "sdxl",
    "int8_wan22_i2v": "wan22_i2v",
}
WITH_MODELS = [name for name in WORKFLOWS if name != "int8_check_your_card"]


pytestmark = in_one_window


def run_tiny(editor, name):
    """Runs the shown graph on a tiny model of its family, with INT8 on the reference engine. The outputs by class."""
    prompt = shrink(editor.export()[1], FAMILIES[name])
    outputs = editor.server.run(prompt)[1]
    shown = {prompt[node]["class_type"]: output for node, output in outputs.items()}
    assert (shown.get("SaveImage") or shown["SaveVideo"])["images"]
    return shown


@pytest.mark.parametrize("name", WITH_MODELS)
def test_it_loads_as_saved_validates_and_runs_on_a_tiny_model(editor, server, name):
    editor.load(WORKFLOWS[name], name)
    workflow, prompt = editor.export()
    assert editor.page.evaluate("app.graph.nodes.filter((node) => !LiteGraph.registered_node_types[node.type])") == []

    def widgets(graph):
        return {int(node["id"]): node.get("widgets_values") for node in graph["nodes"]}

    assert widgets(workflow) == widgets(WORKFLOWS[name])
    assert len(workflow["links"]) == len(WORKFLOWS[name]["links"])
    for kind in {node["class_type"] for node in prompt.values()}:
        module = server.request(f"/object_info/{kind}")[kind]["python_module"]
        assert (module.split(".")[0] in ("nodes", "comfy_extras")) != kind.startswith("Int8")
    # The server accepts it, and gets as far as the first empty model file.
    _, failure = server.result(server.queue(prompt))["status"]["messages"][-1]
    assert "Loader" in failure["node_type"]

    shown = run_tiny(editor, name)
    if name == "int8_calibration":
        assert len(shown["Int8CalibrationResult"]["int8_calibration"][0]["sigmas"]) == 3
    else:
        runs = json.loads(shown["Int8TimingReport"]["int8_report"][0]["json"])["runs"]
        assert runs[-1]["routing"]["int8_calls"] > 0
    if name.endswith("against_stock"):
        assert runs[0]["routing"] is None and runs[0]["seed"] == runs[1]["seed"]
        assert runs[0]["settings"] == runs[1]["settings"]
        assert runs[0]["attention_calls"] == runs[1]["attention_calls"] == runs[1]["routing"]["int8_calls"]
        assert (runs[1]["routing"]["density"] is not None) == ("video" in name)
        seen = shown["Int8Compare"]["int8_compare"][0]["title"]
        assert seen != "Identical" and seen in dict(shown["Int8TimingReport"]["int8_report"][0]["verdict"])["Picture"]


@pytest.mark.parametrize("name", ["int8_against_stock", "int8_calibration", "int8_flux2"])
def test_it_makes_a_picture_with_the_nodes_that_measure_bypassed(editor, name):
    editor.load(WORKFLOWS[name], name)
    for kinds in (
        ["Int8StepTimer", "Int8CalibrateModel"],
        ["Int8TimingReport", "Int8CalibrationResult", "Int8Compare"],
    ):
        for node in WORKFLOWS[name]["nodes"]:
            editor.set(node["id"], bypassed=node["type"] in kinds)
        assert not run_tiny(editor, name).keys() & kinds


def test_the_card_check_runs_as_it_is_and_its_result_is_not_saved(editor):
    editor.load(WORKFLOWS["int8_check_your_card"], "card")
    editor.run()
    panel = editor.panel("int8_benchmark")
    expect(panel.locator("header.int8-warning")).to_contain_text("INT8 cannot run here")
    expect(panel).not_to_contain_text("PASS")
    editor.wait_until_drawn()
    assert panel.get_by_role("button", name="Copy as Markdown").bounding_box()["y"] < 600  # on a laptop's screen
    assert editor.copied(panel, "Copy as Markdown").startswith("# INT8 Attention card report")
    assert editor.save("saved-card")["nodes"][1]["widgets_values"] == ["common", "bf16", 40, "", False]
    expect(panel).to_contain_text("INT8 cannot run here")


def test_calibration_shows_its_map_and_its_file_and_does_not_repeat_itself(editor):
    model = editor.add("StandInModel", 0, 2000, family="wan_t2v"), 0
    text = editor.add("StandInPrompt", 400, 2000, family="wan_t2v")
    calibrate = editor.add_by_search("INT8 Calibrate", 250, 200)
    links = {"model": model, "positive": (text, 0), "negative": (text, 0), "latent_image": (text, 1)}
    editor.set(calibrate, steps=2, engine="reference", **links)
    editor.add("Int8SaveProfile", 700, 200, schedule=(calibrate, 0), name="shown")
    editor.run()
    heat_map = editor.panel("calibration")
    expect(heat_map.locator(".int8-map i")).to_have_count(2 * 4)
    expect(heat_map.locator(".int8-map i").last).to_have_attribute("title", re.compile(r"Block 3, .*%, gain [\d.]+%"))
    expect(editor.panel("int8_saved")).to_contain_text(re.compile(r"shown_\d+\.json"))

    schedule = editor.add("Int8Schedule", 700, 400, scales=editor.copied(heat_map, "Copy profile"))
    editor.add("PreviewAny", 0, 2400, source=(schedule, 0))
    editor.run()
    expect(editor.panel("int8_schedule")).to_contain_text("Lowest scale of any block")
    expect(heat_map.locator(".int8-badge")).to_have_text("Replayed")


@pytest.mark.parametrize("name", ["int8_against_stock", "int8_video_against_stock"])
def test_the_verdict_is_in_view_on_a_laptop(editor, name):
    editor.page.set_viewport_size({"width": 1366, "height": 768})
    editor.load(WORKFLOWS[name], name)
    editor.page.wait_for_timeout(400)  # time for the editor to fit the view after all
    editor.wait_until_drawn()
    expect(editor.panel("int8_report")).to_be_in_viewport(ratio=0.99)


def test_every_node_has_a_help_page_without_tables(editor, server):
    nodes = [name for name in server.request("/object_info") if name.startswith("Int8")]
    pages = [editor.page.request.get(f"{server.url}/extensions/int8-attention/docs/{name}.md") for name in nodes]
    assert len(nodes) >= 11 and [page.url for page in pages if not page.ok or "\n|" in page.text()] == []
