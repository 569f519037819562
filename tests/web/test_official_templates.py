"""The switch and the menu command on the local templates that ComfyUI's makers ship. A release check."""

import asyncio
import copy
import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host import switch
from host.editor import Editor, expect
from host.tiny_prompt import shrink

from .windows import in_two_windows

# Among the most used, all with their loaders inside a subgraph: a tiny model's family, and the number of samplers.
SAMPLED = {
    "image_z_image_turbo": ("zimage", 1),
    "video_wan2_2_14B_i2v": ("wan22_i2v", 2),  # the input image is encoded for the model
    "video_minimax_h3_i2v": ("h3", 1),  # a custom sampler with a guider
    "video_ltx2_3_i2v": ("ltx2", 2),  # two of those
    "image_qwen_image_edit_2509": ("qwen_edit", 1),
}
FILE_INPUTS = {"LoadImage": "image", "LoadImageMask": "image", "LoadVideo": "file", "LoadAudio": "audio"}
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
MISSING_TYPES = """[app.graph, ...app.graph.subgraphs.values()].flatMap((graph) => graph.nodes)
    .filter((node) => !node.subgraph && !LiteGraph.registered_node_types[node.type]).map((node) => node.type)"""


@pytest.fixture(scope="session")
def templates(request, tmp_path_factory):
    """By name. COMFYUI_TEMPLATES names a folder of them, in place of the newest on PyPI."""
    if not request.config.getoption("release"):
        pytest.skip("the sweep over ComfyUI's templates runs with --release")
    folder = os.environ.get("COMFYUI_TEMPLATES")
    if not folder:
        target = tmp_path_factory.mktemp("templates")
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target]
        subprocess.run([*install, "comfyui-workflow-templates-json"], check=True)
        folder = target / "comfyui_workflow_templates_json" / "templates"
    index = json.loads(Path(folder, "index.json").read_bytes())
    names = [each["name"] for group in index for each in group["templates"] if each.get("openSource") is not False]
    return {name: json.loads(Path(folder, f"{name}.json").read_bytes()) for name in sorted(set(names))}


def wait(coroutine):
    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop
        return pool.submit(asyncio.run, coroutine).result()


def touch_files(base, workflow, prompt):
    """Validation only asks that models and inputs exist."""
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    models = [model for graph in graphs for node in graph["nodes"] for model in node["properties"].get("models", [])]
    paths = [base / "models" / model["directory"] / model["name"] for model in models]
    for node in prompt.values():
        if isinstance(name := node["inputs"].get(FILE_INPUTS.get(node["class_type"])), str):
            paths.append(base / "input" / name.removesuffix(" [input]"))
    for path in paths:
        if path.resolve().is_relative_to(base.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def test_each_sampler_is_reached_once_and_the_prompt_validates_as_before(
    templates, comfy, browser, server, monkeypatch
):
    import execution
    import folder_paths

    import nodes

    (comfy.base / "input").mkdir(exist_ok=True)
    wait(nodes.init_builtin_extra_nodes())
    handler = comfy.module("nodes.switch.handler")
    monkeypatch.setattr(handler, "_stored_settings", lambda: switch.settings(Enabled=True))
    editor, counts, faults = Editor(browser, server), Counter(local=len(templates)), []

    def validated(prompt):
        folder_paths.filename_list_cache.clear()
        valid, _, outputs, errors = wait(execution.validate_prompt("sweep", prompt, None))
        return valid, sorted(outputs), {node: sorted(e["details"] for e in errors[node]["errors"]) for node in errors}

    editor.page.evaluate("app.canvas.stopRendering()")
    for name, template in templates.items():
        editor.load(template, "template")
        editor.page.evaluate(TWO_FRAMES)
        # The front end itself trips over a few templates as it opens them.
        editor.errors[:] = [error for error in editor.errors if "int8-attention/" in error]
        if editor.page.evaluate(MISSING_TYPES):
            counts["need nodes that this ComfyUI lacks"] += 1
            continue
        workflow, prompt = editor.export()
        touch_files(comfy.base, workflow, prompt)
        request = {"prompt": copy.deepcopy(prompt), "extra_data": {"extra_pnginfo": {"workflow": workflow}}}
        changed = handler.on_prompt(request)["prompt"]
        said, reached = comfy.last_event("switch"), switch.times_reached(changed, "Int8Switch")
        editor.command("Int8Attention.AddToWorkflow")
        editor.page.evaluate(TWO_FRAMES)
        checks = {
            "the page raises nothing": editor.errors == [],
            "reached once": all(times == {1} for times in reached.values()),
            "nothing else is served": sorted(said["served"]) == sorted(reached),
            "written as queued": json.dumps(changed) == json.dumps(prompt),
            "validates as before": validated(changed) == (before := validated(prompt)),
            "the command reaches the same": switch.times_reached(wired := editor.export()[1], "Int8Attention")
            == reached,
            "the command's prompt validates as before": validated(wired) == before,
        }
        faults += [f"{name}: {check}" for check, passed in checks.items() if not passed]
        counts.update(loaded=1, valid=before[0] and not before[2], with_samplers=bool(reached), samplers=len(reached))
        counts["samplers in subgraphs"] += sum(":" in sampler for sampler in reached)
    editor.context.close()
    print(dict(counts))
    assert faults == []
    assert counts["samplers"] > 100 and counts["valid"] > counts["loaded"] / 2


@in_two_windows
@pytest.mark.parametrize("name", SAMPLED)
def test_with_the_switch_on_it_samples_in_int8_and_the_sidebar_says_so(templates, window, name):
    def with_tiny_models(route):
        request = route.request.post_data_json
        for node in shrink(request["prompt"], family).values():
            if node["class_type"] == "LoadImage":
                node["inputs"]["image"] = "example.png"
        route.continue_(post_data=json.dumps(request))

    family, count = SAMPLED[name]
    window.load(templates[name], name)
    samplers = switch.times_reached(window.export()[1], "Int8Attention")
    assert len(samplers) == count and all(":" in sampler for sampler in samplers)
    with (
        window.page.route("**/api/prompt", with_tiny_models),
        switch.switched(window.server),
        window.sidebar_open() as tab,
    ):
        window.run()
        expect(tab.locator(".int8-panel").first).to_contain_text("of attention's work in INT8")
        expect(tab.locator(".int8-badge", has_text=re.compile("."))).to_have_count(0)
        cards = " ".join(tab.locator(".int8-panel").all_inner_texts())
    assert all(f"#{sampler}" in cards for sampler in samplers)
    calls = re.findall(r"([\d,]+) of ([\d,]+) calls in INT8", cards)
    print(name, calls)
    assert calls and all(ours == all_calls for ours, all_calls in calls)
    assert [error for error in window.errors if "int8-attention/" in error] == []
