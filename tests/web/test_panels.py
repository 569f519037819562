"""What the panels show in Chromium, against a real server, on both front ends and in both node renderers."""

import itertools
import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host.comfyui import ROOT
from host.editor import expect

from .windows import ONE_OF_EACH, in_one_window, in_two_windows

NUMBERS = itertools.count(1000)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TIMED = ("summary", "steps", "int8_report")


@contextmanager
def held(editor):
    """Queues the workflow, and keeps it in the middle of sampling."""
    gate = editor.server.base / "gate"
    gate.touch()
    try:
        editor.start()
        expect(editor.panel("steps")).to_contain_text("Sampling: ")
        yield
    finally:
        gate.unlink()


def timed_graph(editor):
    """A tiny Wan, whose cross-attention is short, with inputs that no other test has sampled."""
    loader = editor.add("UNETLoader", 0, 2000, unet_name="tiny_wan.safetensors")
    model = editor.add("Gate", 0, 2200, model=(loader, 0)), 0
    text = editor.add("RandomConditioning", 400, 2000, seed=next(NUMBERS), control_after_generate="fixed")
    empty = editor.add("EmptyHunyuanLatentVideo", 800, 2000, width=96, height=96, length=5)
    inputs = {"positive": (text, 0), "negative": (text, 0), "latent_image": (empty, 0)}
    inputs |= {"steps": 4, "cfg": 1, "seed": 1, "control_after_generate": "fixed"}
    int8 = editor.add("Int8Attention", 90, 160, model=model, engine="reference", min_tokens=32)
    timer = editor.add("Int8StepTimer", 460, 160, model=(int8, 0))
    sampler = editor.add("KSampler", 1200, 2000, model=(timer, 0), **inputs)
    report = editor.add("Int8TimingReport", 1170, 160, latent=(sampler, 0), timing=(timer, 1))
    editor.remember()
    return SimpleNamespace(int8=int8, timer=timer, sampler=sampler, report=report, model=model, inputs=inputs)


def expect_labels(editor, label, names=TIMED):
    for name in names:
        expect(editor.panel(name).locator(".int8-badge")).to_have_text(label)


def expect_steps(editor, steps, label=""):
    """All three panels show a run of that many steps."""
    expect(editor.panel("summary")).to_contain_text(f"{2 * steps} of {4 * steps} calls")
    for name in TIMED[1:]:
        expect(editor.panel(name).locator(".int8-bar")).to_have_count(steps)
    expect_labels(editor, label)


def expect_empty(editor, names=TIMED):
    editor.page.wait_for_timeout(400)  # time for a wrong result to appear
    for name in names:
        expect(editor.panel(name).locator(".int8-hint")).to_be_visible()


def test_a_result_stays_with_its_workflow_through_tabs_undo_cache_and_reload(editor):
    graph = timed_graph(editor)
    before, prompt = editor.export()
    editor.run()
    expect_steps(editor, 4)
    assert "int8_panel" not in json.dumps(editor.export()) and editor.export()[1] == prompt

    copy = f"copy{next(NUMBERS)}"
    editor.load(before, copy)
    expect_empty(editor)
    editor.switch_to(editor.tab)
    expect_steps(editor, 4)

    editor.set(graph.sampler, steps=9)
    editor.remember()
    editor.command("Comfy.Undo")
    editor.page.wait_for_function("id => app.graph.getNodeById(id)?.widgets[2].value === 4", arg=graph.sampler)
    editor.set(graph.sampler, steps=5)
    editor.remember()
    with held(editor):
        expect_labels(editor, "Running, earlier result", ["summary", "int8_report"])
        editor.switch_to(copy)
    assert editor.finish()[0] == "execution_success"
    expect_empty(editor)
    editor.switch_to(editor.tab)
    expect_steps(editor, 5)

    if editor.name in ONE_OF_EACH:
        editor.set(graph.sampler, steps=6)
        editor.remember()
        with held(editor):
            # The editor saves its draft after 512 ms. A timer of the same page cannot overtake that one.
            editor.page.evaluate("new Promise((done) => setTimeout(done, 800))")
            editor.open()
            expect_labels(editor, "Running", ["steps"])
            expect_labels(editor, "Running, earlier result", ["summary", "int8_report"])
            expect(editor.panel("int8_report").locator(".int8-bar")).to_have_count(5)
        expect_steps(editor, 6)
        editor.set(graph.sampler, steps=5)  # from before the reload, and only the newer server's cache keeps it
    editor.run()
    if editor.name == "pinned-canvas":
        expect_steps(editor, 5)
        editor.run()
    expect_steps(editor, 5, "Replayed")
    report = editor.panel("int8_report")
    assert json.loads(editor.copied(report, "Copy as JSON"))["runs"][-1]["replayed"]
    assert "replayed from ComfyUI's cache" in editor.copied(report, "Copy as Markdown")


@in_two_windows
def test_a_workflow_that_is_opened_again_has_no_results(editor):
    def run_an_edit(steps):
        editor.set(graph.sampler, steps=steps)
        editor.remember()
        editor.run()
        expect_steps(editor, steps)

    graph = timed_graph(editor)
    name = f"kept{next(NUMBERS)}"
    saved = editor.save(name)
    run_an_edit(2)
    editor.close_and_open(name)
    expect_empty(editor)

    editor.load(saved, f"imported-{name}")
    run_an_edit(3)
    editor.load(saved, f"imported-{name}")
    expect_empty(editor)


@in_two_windows
def test_a_node_does_not_inherit_the_result_of_another_type_with_its_id(editor):
    schedule = editor.add("Int8Schedule", 200, 200)
    editor.add("PreviewAny", 0, 2400, source=(schedule, 0))
    editor.run()
    expect(editor.panel("int8_schedule")).to_contain_text("Constant 1")
    editor.page.evaluate(
        """id => {
            app.graph.remove(app.graph.getNodeById(id));
            app.graph.add(Object.assign(LiteGraph.createNode("Int8StepTimer"), { id, pos: [200, 200] }));
        }""",
        schedule,
    )
    expect_empty(editor, ["steps"])


@in_two_windows
def test_a_new_node_does_not_inherit_the_result_of_one_that_was_undone(editor):
    def add_schedule():
        schedule = editor.add("Int8Schedule", 200, 200)
        editor.add("PreviewAny", 0, 2400, source=(schedule, 0))
        editor.remember()

    editor.remember()
    add_schedule()
    editor.run()
    for command, nodes in (("Undo", 0), ("Redo", 2), ("Undo", 0)):
        editor.command(f"Comfy.{command}")
        editor.page.wait_for_function(f"app.graph.nodes.length === {nodes}")
        if nodes:
            expect(editor.panel("int8_schedule")).to_contain_text("Constant 1")
    add_schedule()
    expect_empty(editor, ["int8_schedule"])


@in_one_window
def test_a_schedule_says_when_its_scales_were_not_used(editor):
    graph = timed_graph(editor)
    schedule = editor.add("Int8Schedule", 820, 160, scales="0.9")
    editor.set(graph.int8, schedule=(schedule, 0), timestep_scales=True, sparsity="balanced", max_error=0)
    editor.run()
    expect(editor.panel("int8_schedule")).to_contain_text("No call used a scale other than 1")
    editor.set(graph.int8, sparsity="off")
    editor.run()
    expect(editor.panel("int8_schedule").locator(".int8-note")).to_have_count(0)


@in_one_window
def test_a_calibration_counts_all_its_stages_and_pictures_that_are_gone_say_so(editor):
    graph = timed_graph(editor)
    watched = editor.add("Int8CalibrateModel", 90, 760, model=graph.model, engine="reference", min_tokens=32), 0
    editor.set(graph.sampler, model=watched, steps=2)
    second = editor.add("KSampler", 1600, 2000, model=watched, **graph.inputs | {"steps": 2, "denoise": 0.25})
    editor.add("Int8Compare", 560, 530, reference=(graph.sampler, 0), candidate=(second, 0))
    editor.run()
    expect(editor.panel("watch")).to_contain_text(re.compile("4 noise levels measured.*in 2 samplers"))
    expect(editor.panel("int8_compare").locator("img").first).to_have_js_property("naturalWidth", 3 * 12)

    editor.remember()
    editor.clear(f"away{next(NUMBERS)}")
    for picture in (editor.server.base / "temp").glob("*.png"):
        picture.unlink()  # as a restart does
    editor.page.context.new_cdp_session(editor.page).send("Network.clearBrowserCache")
    editor.switch_to(editor.tab)
    expect(editor.panel("int8_compare")).to_contain_text("Run again to see them")


def test_several_samplers_then_a_cancelled_and_a_refused_run(editor):
    graph = timed_graph(editor)
    schedule = editor.add("Int8Schedule", 820, 160, scales="1, 0.9")
    editor.set(graph.int8, schedule=(schedule, 0), timestep_scales=True)
    second = editor.add("KSampler", 1600, 2000, model=(graph.timer, 0), **graph.inputs | {"steps": 3})
    editor.add("Int8Compare", 560, 530, reference=(graph.sampler, 0), candidate=(second, 0))
    editor.run()

    steps, curve, compare = map(editor.panel, ("steps", "int8_schedule", "int8_compare"))
    expect(editor.panel("summary")).to_contain_text(re.compile("82% of attention's work.*Error.*Gain.*14 of 28 calls"))
    for sampler, count in ((second, 3), (graph.sampler, 4)):
        steps.get_by_role("button", name=f"Sampler #{sampler}").click()
        expect(steps.locator(".int8-bar")).to_have_count(count)
    first, last = (1 - float(y) for y in re.findall(r"V([\d.]+)", curve.locator(".int8-curve").get_attribute("d")))
    assert last / first == pytest.approx(0.9)
    expect(compare.locator("figcaption")).to_have_text(["Reference", "Candidate", "Difference x10"])
    expect(compare.locator("img").first).to_have_js_property("naturalWidth", 3 * 12)

    editor.set(second, seed=2)
    with held(editor):
        editor.server.request("/interrupt", {})
        assert editor.finish()[0] == "execution_interrupted"
    expect(steps.get_by_role("button", name="replayed")).to_have_count(1)
    expect_labels(editor, "Partial", ["steps"])
    expect_labels(editor, "Cancelled, earlier result", ["summary", "int8_schedule", "int8_compare", "int8_report"])

    editor.set(schedule, scales=f"1, {MARKUP}")
    editor.start()
    expect(curve).to_contain_text('scales: entry 2, "<img", is not a number')
    expect_labels(editor, "Earlier run, partial", ["steps"])
    expect_labels(editor, "Earlier run", ["summary", "int8_compare"])
    editor.page.keyboard.press("Escape")
    editor.set(schedule, scales="1, 0.8")
    expect(curve).not_to_contain_text("Could not run")


@in_one_window
def test_a_replay_of_two_samplers_shows_the_newest_figures(editor):
    graph = timed_graph(editor)
    second = editor.add("KSampler", 1600, 2000, model=(graph.timer, 0), **graph.inputs | {"steps": 3})
    editor.add("Int8Compare", 560, 530, reference=(graph.sampler, 0), candidate=(second, 0))
    editor.run()
    for sampler, steps in ((graph.sampler, 6), (second, 5)):
        editor.set(sampler, steps=steps)
        for label in ("Partly replayed", "Replayed"):
            editor.run()
            expect_labels(editor, label, ["summary", "steps"])
            expect(editor.panel("summary")).to_contain_text(
                re.compile(f"Not counted.*{2 * steps} of {4 * steps} calls")
            )
            expect(editor.panel("steps").locator(".int8-bar")).to_have_count(steps)


def test_a_sparse_run_inside_a_subgraph_and_the_node_that_it_replaces(editor):
    graph = timed_graph(editor)
    editor.set(graph.int8, model=(editor.add("Int8Attention", 460, 500, model=graph.model), 0), sparsity="balanced")
    outer = editor.page.evaluate(
        "ids => app.graph.convertToSubgraph(new Set(ids.map((id) => app.graph.getNodeById(id)))).node.id",
        [graph.int8, graph.timer, graph.sampler, graph.report],
    )
    editor.run()
    expect(editor.panel("summary")).to_contain_text("Replaced by a later node")
    editor.page.evaluate(
        """id => {
            const node = app.graph.getNodeById(id);
            app.canvas.openSubgraph(node.subgraph, node);
        }""",
        outer,
    )
    expect_steps(editor, 4)
    expect(editor.panel("summary")).to_contain_text(re.compile(r"Density[\d.]+%Sparse error[\d.]+%.*INT8 sparse fast"))


@in_two_windows
def test_each_use_of_a_subgraph_has_its_own_summary(editor):
    graph = timed_graph(editor)
    editor.page.evaluate(
        """ids => {
            const first = app.graph.convertToSubgraph(new Set(ids.map((id) => app.graph.getNodeById(id)))).node;
            const second = LiteGraph.createNode(first.type);
            app.graph.add(second);
            first.inputs.forEach(({ link }, slot) => {
                if (link == null) return;
                const { origin_id, origin_slot } = app.graph.getLink(link);
                app.graph.getNodeById(origin_id).connect(origin_slot, second, slot);
            });
            app.canvas.openSubgraph(first.subgraph, first);
        }""",
        [graph.int8, graph.timer, graph.sampler, graph.report],
    )
    summary = editor.panel("summary")
    for label in ("", "Replayed"):
        editor.run()
        expect_steps(editor, 4, label)
        expect(summary.get_by_role("button")).to_have_count(2)
        expect(summary).not_to_contain_text("Not counted")


def test_a_summary_gives_no_share_of_work_that_it_did_not_see(editor):
    ran = {"precision": "fast", "sparse": False, "detour": "too short for sparsity", "shape": [1] * 5}
    unseen = {"reason": "never reached the node", "backend": "blocks.self_attn", "shape": None}
    data = {"int8": [ran | {"calls": 12, "share": 1}], "declined": [unseen | {"calls": 28, "share": 0}]}
    data |= {"int8_calls": 12, "declined_calls": 28, "int8_share": 1, "share_is_known": False, "kernels": ["sm_89"]}
    shown = editor.page.evaluate(
        """async (data) => {
            const { summary } = await import("/extensions/int8-attention/panels/summary.js");
            const { title, body } = summary.render({ ...data, notes: [], samplers: [] }, { results: [] });
            return [title, ...body.filter(Boolean).map((part) => part.textContent)].join(" ");
        }""",
        data,
    )
    assert shown.startswith("12 of 40 attention calls in INT8") and "%" not in shown
    assert "too short for sparsity?12" in shown and "blocks.self_attn: never reached the node?28" in shown


def test_a_panel_follows_size_and_theme_and_text_stays_text(editor):
    node = editor.add("Int8Benchmark", 200, 200)
    table = {"title": MARKUP, "columns": [MARKUP], "rows": [[MARKUP]], "highlight": []}
    data = {"title": MARKUP, "advice": [MARKUP], "machine": MARKUP, "tables": [table], "notes": [MARKUP]}
    editor.page.evaluate(
        """async ([node, data]) => {
            const { ledger, shownWorkflow } = await import("/extensions/int8-attention/session.js");
            const id = shownWorkflow();
            ledger.queued(id, id, { [node]: { class_type: "Int8Benchmark" } }, {});
            ledger.output(id, String(node), data);
            ledger.ended(id, "done");
        }""",
        [node, data],
    )
    panel = editor.panel("int8_benchmark")
    expect(panel.get_by_text(MARKUP)).to_have_count(7)
    expect(panel.locator("img, b")).to_have_count(0)

    editor.wait_until_drawn()
    before = panel.bounding_box()
    editor.drag_corner(node, 80, 120)
    editor.page.wait_for_function(
        "([panel, old]) => panel.offsetHeight > old.height + 60 && Math.abs(panel.offsetWidth - old.width - 80) < 12",
        arg=[panel.element_handle(), before],
    )

    def contrast():
        """The text's brightness less the background's, whatever notation the theme uses."""
        return panel.evaluate(
            """(panel) => {
                const paint = new OffscreenCanvas(1, 1).getContext("2d");
                const [text, ground] = ["color", "backgroundColor"].map((name) => {
                    paint.reset();
                    paint.fillStyle = getComputedStyle(panel)[name];
                    paint.fillRect(0, 0, 1, 1);
                    return paint.getImageData(0, 0, 1, 1).data[1];
                });
                return text - ground;
            }"""
        )

    assert contrast() > 150
    editor.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    expect(editor.page.locator(".dark-theme")).to_have_count(0)
    assert contrast() < -150


@in_two_windows
def test_the_template_browser_lists_each_and_opens_it_readably(editor):
    editor.page.set_viewport_size({"width": 1366, "height": 768})
    editor.page.get_by_role("button", name="Templates").first.click()
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text("int8-attention", exact=True).first.click()
    for path in sorted((ROOT / "workflows").glob("*.json")):
        dialog.get_by_text(path.stem, exact=True).evaluate("title => title.scrollIntoView({block: 'end'})")
        expect(dialog.locator(f"img[alt={path.stem}]").first).to_have_js_property("naturalWidth", 512)
    dialog.get_by_text("int8_ltx2_3_i2v").click()
    expect(editor.page.get_by_role("heading", name="LTX-2.3 with INT8 attention")).to_be_in_viewport(ratio=0.9)
    editor.page.wait_for_timeout(500)  # time for the editor to fit the view after all
    assert editor.page.evaluate("app.canvas.ds.scale") == pytest.approx(0.8)
    assert "int8_template" not in editor.export()[0]["extra"]
