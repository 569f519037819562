"""The node for WanVideoWrapper's models, on a stand-in for that pack."""

import logging

import pytest
import torch
from host import wan_wrapper_pack as pack

CALLS = 4 * 2 * 3


@pytest.fixture
def patched(comfy):
    pack.MODES_RUN.clear()
    return lambda model, **inputs: comfy.run("Int8WanVideoWrapper", model=model, **{"engine": "reference", **inputs})[0]


def reasons(comfy):
    return {(row["reason"], row["backend"]): row["calls"] for row in comfy.last_event("summary")["declined"]}


@pytest.mark.parametrize("mode", ["sdpa", "sageattn", "comfy", "flash_attn_2"])
def test_it_takes_the_place_of_any_plain_backend_for_its_own_samplers_only(comfy, patched, caplog, mode):
    model = pack.load(mode, k_lens=torch.tensor([64]))
    stock, served = pack.sample(model), patched(model).clone()
    pack.MODES_RUN.clear()
    with caplog.at_level(logging.INFO):
        latent = pack.sample(served)
    assert pack.MODES_RUN == [] and 0 < (latent - stock).norm() < 0.02 * stock.norm()
    summary = comfy.last_event("summary")
    assert (summary["int8_calls"], summary["level"]) == (CALLS, "ok") and summary["error"] > 0
    assert caplog.text.count(f"{CALLS} of {CALLS} calls") == 1
    assert torch.equal(pack.sample(served), latent) and torch.equal(pack.sample(model), stock)
    assert model.model.diffusion_model.times_sampled == 4


def test_comfyui_validates_its_links_and_its_block_list(comfy):
    node = comfy.classes["Int8WanVideoWrapper"]
    assert [node.INPUT_TYPES()["required"]["model"][0], *node.RETURN_TYPES] == ["WANVIDEOMODEL"] * 2
    assert node.validate_inputs("0-3") is True and "x" in node.validate_inputs("x")


def test_declined_calls_keep_their_backend_and_exact_ones_get_pytorchs(comfy, patched):
    pack.sample(patched(pack.load("sageattn"), start_percent=0.25, exact_blocks="-1"))
    assert reasons(comfy) == {
        ("listed in exact_blocks", "pytorch"): 8,
        ("outside start_percent to end_percent", "sageattn"): 4,
    }
    assert sorted(pack.MODES_RUN) == ["sageattn"] * 4 + ["sdpa"] * 8


def test_the_guard_replaces_what_is_too_inaccurate(comfy, patched):
    model = pack.load()
    assert torch.equal(pack.sample(patched(model, max_error=1e-6)), pack.sample(model))
    assert {move["block"] for move in comfy.last_event("summary")["demoted"]} == {0, 1, 2}


@pytest.mark.parametrize(
    ("mode", "options", "said"),
    [
        ("sageattn_ultravico", {}, "keeps those calls: sageattn_ultravico"),
        ("flash_attn_2", {"k_lens": torch.tensor([60])}, "keeps those calls: flash_attn_2"),
        ("sdpa", {"bias": 1}, "unknown argument"),
        ("radial_sage_attention", {}, "stood aside"),
    ],
)
def test_calls_that_may_mean_something_else_are_left_alone(comfy, patched, mode, options, said):
    model = pack.load(mode, **options)
    assert torch.equal(pack.sample(patched(model)), pack.sample(model))
    assert said in str(comfy.last_event("summary"))


def test_a_network_that_finds_its_attention_elsewhere_runs_as_it_would(comfy, patched, monkeypatch):
    model = pack.load()
    monkeypatch.setattr(pack.Network, "__module__", __name__)
    assert torch.equal(pack.sample(patched(model)), pack.sample(model))
    assert "a way that the node does not know" in str(comfy.last_event("summary"))


def test_sparsity_is_graded_by_the_whole_schedule_in_a_second_sampler_too(comfy, patched, monkeypatch):
    rules, spans = comfy.module("kernel.policy.rules"), []
    monkeypatch.setattr(rules, "tolerance_at", lambda name, *span: spans.append(span) or 0.05)
    served = patched(pack.load(), sparsity="balanced", dense_blocks="0")
    for timesteps in ((1000, 938), (833, 625)):
        pack.sample(served, timesteps, tokens=256)
    quarters = [(quarter / 4, (quarter + 1) / 4) for quarter in range(4)]
    assert list(dict.fromkeys(spans)) == [pytest.approx(quarter, abs=0.01) for quarter in quarters]
    assert {row["sparse"]: row["calls"] for row in comfy.last_event("summary")["int8"]} == {True: 8, False: 4}


def test_a_failed_run_leaves_nothing_behind_and_a_second_node_replaces_the_first(comfy, patched):
    model, attention = pack.load(), pack.attention
    with pytest.raises(TypeError):
        pack.sample(patched(model), fail_at=1)
    assert pack.attention is attention and not any("forward" in vars(part) for part in model.model.modules())
    pack.sample(patched(patched(model), precision="accurate"))
    assert [(row["precision"], row["calls"]) for row in comfy.last_event("summary")["int8"]] == [("accurate", CALLS)]
