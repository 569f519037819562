"""The panels in Chromium, against a real server, in both node renderers."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host.editor import Editor, expect

PROMPTS = itertools.count(1000)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module", params=["canvas", "vue"])
def window(browser, server, request):
    window = Editor(browser, server, vue=request.param == "vue")
    yield window
    window.context.close()


@pytest.fixture
def editor(window):
    window.clear()
    window.errors.clear()
    yield window
    assert window.errors == []


def sampling(editor):
    """Out of sight: a tiny Wan, whose cross-attention is short, and inputs that no other test has sampled."""
    loader = editor.add("UNETLoader", 0, 2000, unet_name="tiny_wan.safetensors")
    text = editor.add("RandomConditioning", 400, 2000, seed=next(PROMPTS), control_after_generate="fixed")
    empty = editor.add("EmptyHunyuanLatentVideo", 800, 2000, width=96, height=96, length=5)
    inputs = {"positive": (text, 0), "negative": (text, 0), "latent_image": (empty, 0)}
    return (loader, 0), inputs | {"steps": 4, "cfg": 1, "seed": 1, "control_after_generate": "fixed"}


def timed_graph(editor, add=None):
    add = add or (lambda node_type, _, x, y: editor.add(node_type, x, y))
    model, inputs = sampling(editor)
    int8 = add("Int8Attention", "INT8 Attention", 250, 200)
    timer = add("Int8StepTimer", "INT8 Step Timer", 680, 200)
    report = add("Int8TimingReport", "INT8 Timing Report", 1130, 200)
    sampler = editor.add("KSampler", 700, 680, model=(timer, 0), **inputs)
    editor.set(int8, model=model, engine="reference", min_tokens=32)
    editor.set(timer, model=(int8, 0))
    editor.set(report, latent=(sampler, 0), timing=(timer, 1))
    return SimpleNamespace(int8=int8, timer=timer, sampler=sampler, report=report, model=model, inputs=inputs)


def stored(workflow):
    return {node["id"]: (node["type"], node.get("widgets_values"), node["properties"]) for node in workflow["nodes"]}


def test_add_by_search_run_read_save_and_reload(editor):
    graph = timed_graph(editor, lambda _, name, x, y: editor.add_by_search(name, x, y))
    before, prompt = editor.export()
    assert "int8_panel" not in json.dumps([before, prompt])
    editor.run()

    summary, steps, report = map(editor.panel, ("summary", "steps", "int8_report"))
    expect(summary).to_contain_text("8 of 16 calls in INT8")
    expect(summary.get_by_role("row").last).to_contain_text(re.compile("Declined: .*min_tokens"))
    expect(steps.locator(".int8-bar")).to_have_count(4)
    run = json.loads(editor.copied(report, "Copy as JSON"))["runs"][-1]
    median = float(steps.locator("header strong").inner_text().split()[0])
    assert median == pytest.approx(run["statistics"]["median_ms"], abs=0.51)
    assert "| INT8 calls | 8 |" in editor.copied(report, "Copy as Markdown")
    expect(editor.page.locator(".int8-badge:visible")).to_have_count(0)

    name = f"saved-{next(PROMPTS)}"
    saved = editor.save(name)
    assert stored(saved) == stored(before)
    assert stored(saved)[int(graph.timer)][1] == [False, "share"]
    editor.open()
    editor.load(saved, name)
    assert editor.export()[1] == prompt
    editor.run()
    expect(report.locator(".int8-badge")).to_have_text("Replayed")


def test_old_figures_are_labelled_until_measured_again(editor):
    graph = timed_graph(editor)
    badges = [editor.panel(name).locator(".int8-badge") for name in ("summary", "steps", "int8_report")]
    editor.run()
    editor.run()
    for badge, label in zip(badges, ("Earlier run", "Earlier run", "Replayed"), strict=True):
        expect(badge).to_have_text(label)
    editor.set(graph.timer, measure_every_run=True)
    editor.run()
    for badge in badges:
        expect(badge).to_have_text("")

    editor.load(editor.export()[0])  # as undo and a change of tab do
    expect(editor.panel("steps").locator(".int8-bar")).to_have_count(4)


def test_the_chart_is_live_and_shows_an_interrupt(editor):
    editor.set(timed_graph(editor).sampler, steps=1000)
    editor.start()
    steps = editor.panel("steps")
    try:
        expect(steps).to_contain_text(re.compile(r"Sampling: [1-9]\d* of 1000 steps"))
    finally:
        editor.server.request("/interrupt", {})
    assert editor.finish()[0] == "execution_interrupted"
    expect(steps).to_contain_text("Stopped before the end")
    assert 0 < steps.locator(".int8-bar").count() < 1000


def test_panels_inside_a_subgraph(editor):
    graph = timed_graph(editor)
    outer = editor.page.evaluate(
        "ids => app.graph.convertToSubgraph(new Set(ids.map((id) => app.graph.getNodeById(id)))).node.id",
        [graph.int8, graph.timer, graph.sampler, graph.report],
    )
    editor.run()
    editor.page.evaluate(
        """id => {
            const node = app.graph.getNodeById(id);
            app.canvas.openSubgraph(node.subgraph, node);
        }""",
        outer,
    )
    expect(editor.panel("summary")).to_contain_text("8 of 16 calls")
    expect(editor.panel("steps").locator(".int8-bar")).to_have_count(4)
    report = editor.panel("int8_report")
    run = json.loads(editor.copied(report, "Copy as JSON"))["runs"][-1]
    assert run["sampler_node"].startswith(f"{outer}:") and len(run["step_ms"]) == 4


def test_schedule_calibration_and_comparison(editor):
    model, inputs = sampling(editor)
    calibrate = editor.add("Int8Calibrate", 100, 150, model=model, engine="reference", **inputs)
    schedule = editor.add("Int8Schedule", 560, 150, scales="1, 0.5")
    int8 = editor.add("Int8Attention", 0, 2400, model=model, engine="reference", timestep_scales=True)
    editor.set(int8, schedule=(schedule, 0))
    sampler = editor.add("KSampler", 400, 2400, model=(int8, 0), **inputs)
    editor.add("Int8Compare", 1020, 150, reference=(calibrate, 2), candidate=(sampler, 0))
    editor.run()

    curve = editor.panel("int8_schedule").locator(".int8-curve").get_attribute("d")
    first, second = (1 - float(y) for y in re.findall(r"V([\d.]+)", curve))
    assert second / first == pytest.approx(0.5)
    heat_map = editor.panel("calibration")
    expect(heat_map.locator(".int8-map i")).to_have_count(4 * 2)
    expect(heat_map.locator(".int8-map i").last).to_have_attribute("title", re.compile(r"Block 1, .* error [\d.]+%"))
    expect(editor.panel("int8_compare")).to_contain_text(re.compile(r"PSNR\d+\.\d\d dB"))

    editor.set(schedule, scales=editor.copied(heat_map, "Copy profile"))
    editor.run()
    expect(editor.panel("int8_schedule")).to_contain_text("Lowest scale of any block")


def test_a_panel_follows_its_nodes_size_and_the_theme(editor):
    graph = timed_graph(editor)
    editor.run()
    steps = editor.panel("steps")
    plot = steps.locator(".int8-plot")
    before = plot.bounding_box()
    editor.drag_corner(graph.timer, 80, 120)
    editor.page.wait_for_function(
        "([plot, height]) => plot.offsetHeight > height + 60", arg=[plot.element_handle(), before["height"]]
    )
    assert plot.bounding_box()["width"] == pytest.approx(before["width"] + 80, abs=12)

    def brightness(name):
        colour = steps.evaluate("(panel, name) => getComputedStyle(panel)[name]", name)
        return sum(map(float, re.findall(r"[\d.]+", colour)[:3])) / 3

    assert brightness("color") > brightness("backgroundColor") + 120
    editor.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    try:
        expect(editor.page.locator(".dark-theme")).to_have_count(0)
        assert brightness("backgroundColor") > brightness("color") + 120
    finally:
        editor.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'dark')")


def test_text_stays_text(editor):
    node = editor.add("Int8Benchmark", 200, 200)
    table = {"title": MARKUP, "columns": [MARKUP], "rows": [[MARKUP]], "highlight": []}
    data = {"title": MARKUP, "passed": True, "tables": [table], "notes": [MARKUP], "markdown": "", "json": ""}
    editor.page.evaluate("([id, data]) => app.graph.getNodeById(id).onExecuted({int8_benchmark: [data]})", [node, data])
    panel = editor.panel("int8_benchmark")
    expect(panel.get_by_text(MARKUP)).to_have_count(5)
    expect(panel.locator("img, b")).to_have_count(0)
