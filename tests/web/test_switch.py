"""The switch, the sidebar's tab and the menu command, as a user meets them on both front ends."""

import itertools
import re
from types import SimpleNamespace

import pytest

pytest.importorskip("playwright", reason="the browser tests need playwright")

from host import switch
from host.editor import expect

from .windows import in_two_windows

NUMBERS = itertools.count(7000)
SWITCH = "Use INT8 Attention in every workflow"
COMMAND = "Add INT8 Attention to this workflow"


pytestmark = in_two_windows


@pytest.fixture(autouse=True)
def sidebar(editor):
    editor.server.request("/settings", switch.settings(Engine="reference"))
    with editor.sidebar_open():
        yield
        set_switch(editor, False)


def set_switch(editor, on):
    box = editor.sidebar.get_by_label(SWITCH)
    if box.is_checked() != on:
        with editor.page.expect_response(re.compile("/settings")):
            box.set_checked(on)


def graph_in_subgraph(editor, loader_inside=True):
    """A timed tiny Wan, with its sampler in a subgraph. The ids are those in the prompt."""
    loader = editor.add("UNETLoader", 500, 100, unet_name="tiny_wan.safetensors")
    timer = editor.add("Int8StepTimer", 500, 300, model=(loader, 0))
    text = editor.add("RandomConditioning", 0, 2000, seed=next(NUMBERS), control_after_generate="fixed")
    empty = editor.add("EmptyHunyuanLatentVideo", 400, 2000, width=64, height=64, length=5)
    links = {"model": (timer, 0), "positive": (text, 0), "negative": (text, 0), "latent_image": (empty, 0)}
    sampler = editor.add("KSampler", 1000, 100, steps=2, cfg=1, control_after_generate="fixed", **links)
    editor.add("SaveLatent", 1400, 100, samples=(sampler, 0))
    editor.page.evaluate(
        "(ids) => void app.graph.convertToSubgraph(new Set(ids.map((id) => app.graph.getNodeById(id))))",
        [sampler, text, empty, *([loader, timer] if loader_inside else [])],
    )
    editor.remember()
    return SimpleNamespace(**{node["class_type"]: name for name, node in editor.export()[1].items()})


def test_the_setting_reaches_a_subgraph_and_the_sidebar_says_what_ran(editor):
    nodes, page = graph_in_subgraph(editor), editor.page
    before = editor.export()[1]
    editor.command("Comfy.ShowSettingsDialog")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("INT8 Attention", exact=True).click()
    expect(dialog).to_contain_text(re.compile(f"{SWITCH}.*Precision.*fast.*Sparsity.*off"))
    with page.expect_response(re.compile("/settings")):
        dialog.get_by_role("switch").click()
    page.keyboard.press("Escape")
    expect(editor.sidebar.get_by_label(SWITCH)).to_be_checked()

    editor.run()
    card = editor.sidebar.locator(".int8-panel")
    expect(card.locator("header")).to_have_text("100% of attention's work in INT8")
    expect(card).to_contain_text(f"The switch, for sampler #{nodes.KSampler}.")
    assert editor.export()[1] == before
    editor.run()
    expect(editor.sidebar).to_contain_text(f"reused its cached result for sampler #{nodes.KSampler}")
    expect(card.locator(".int8-badge")).to_have_text("Earlier run")

    before[nodes.KSampler]["inputs"]["seed"] += 1
    editor.server.run(before)
    expect(card.locator(".int8-badge")).to_have_text("")
    set_switch(editor, False)
    editor.server.run(before)
    expect(editor.sidebar).to_contain_text("The latest run was queued elsewhere")
    expect(card.locator(".int8-badge")).to_have_text("Earlier run")


def test_a_cached_stock_run_is_not_shown_with_the_figures_of_the_switch(editor):
    graph_in_subgraph(editor, loader_inside=False)
    steps = editor.panel("steps")
    shown = {}
    for on in (False, True, False):
        set_switch(editor, on)
        editor.run()
        expect(steps.locator(".int8-badge")).not_to_have_text("Running")
        shown.setdefault(on, steps.locator("dl").inner_text())
    replayed = steps.locator(".int8-badge").inner_text() == "Replayed"
    assert replayed or not editor.vue  # the newer server keeps old results
    assert not replayed or steps.locator("dl").inner_text() == shown[False]
    expect(editor.sidebar.locator(".int8-badge")).to_have_text("Earlier run")


@pytest.mark.parametrize("loader_inside", [True, False])
def test_the_command_adds_a_real_node_in_one_step_and_that_node_then_decides(editor, loader_inside):
    nodes, page = graph_in_subgraph(editor, loader_inside), editor.page
    before = editor.export()[1]
    editor.sidebar.get_by_role("button", name=COMMAND).click()
    editor.sidebar.get_by_role("button", name=COMMAND).click()
    expect(page.get_by_text("Nothing was added").last).to_be_visible()
    prompt = editor.export()[1]
    (added,) = prompt.keys() - before.keys()
    assert switch.times_reached(prompt, "Int8Attention") == {nodes.KSampler: {1}}

    set_switch(editor, True)
    editor.run()
    expect(editor.sidebar.locator(".int8-panel")).to_contain_text(f"Node #{added}, for sampler #{nodes.KSampler}.")
    expect(editor.sidebar).to_contain_text(f"it has its own INT8 Attention (#{added})")
    editor.command("Comfy.Undo")
    assert editor.export()[1] == before


def test_a_bypassed_node_wins_and_a_sampler_out_of_reach_is_announced(editor):
    loader = editor.add("StandInModel", 0, 2000, family="wan_t2v")
    own = editor.add("Int8Attention", 400, 2000, model=(loader, 0), bypassed=True)
    for pipe in (editor.add("StandInPipe", 800, 2000, model=(own, 0)), editor.add("StandInPipeLoader", 0, 2400)):
        sampler = editor.add("StandInPipeSampler", 1200, 2000, pipe=(pipe, 0), family="wan_t2v")
        editor.add("SaveLatent", 1600, 2000, samples=(sampler, 0))
    set_switch(editor, True)
    editor.start()
    # In the tab, and in a toast, which may be gone by the run's end.
    expect(editor.page.get_by_text(f"left sampler #{sampler} alone").nth(1)).to_be_attached()
    assert editor.finish()[0] == "execution_success"
    expect(editor.sidebar).to_contain_text(f"own INT8 Attention (#{own}) is bypassed or muted")
