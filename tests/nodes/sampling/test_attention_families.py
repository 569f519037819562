"""Coverage and block numbers in each model family."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from host import families
from host.patches import distance, routes, sample, stock

EXACT, ASKS = "listed in exact_blocks", "the model asks for exact attention"
WAN = {"blocks": [2] * 4}
FLUX = {"double_blocks": [1, 1], "single_blocks": [1, 1]}
# Each list of blocks in the order of their numbers, with the attention calls that every block makes in a step.
CALLS = {
    "wan_t2v": WAN,
    "wan22_i2v": WAN,
    "wan21_i2v": {"blocks": [3] * 4},
    "wan_vace": {"blocks": [4, 2, 4, 2]},
    "wan_s2v": {"blocks": [3, 2, 3, 2]},
    "wan_animate": {"blocks": [3] * 5},
    "wan_animate2": {"blocks": [8] * 4},
    "wan_causal": WAN,
    "ltx": {"transformer_blocks": [2] * 3},
    "ltx2": {"transformer_blocks": [6] * 4},
    "h3": {"blocks": [1] * 4},
    "hv15": {"txt_in.individual_token_refiner.blocks": [1, 1], "double_blocks": [1] * 4},
    "qwen": {"transformer_blocks": [1] * 4},
    "qwen_edit": {"transformer_blocks": [1] * 4},
    "kontext": FLUX,
    "flux2": FLUX,
    "zimage": {"context_refiner": [1, 1], "noise_refiner": [1, 1], "layers": [1] * 4},
    "lumina2": {"context_refiner": [1, 1], "noise_refiner": [1, 1], "layers": [1] * 3},
    "chroma": FLUX,
    "krea2": {"txtfusion.layerwise_blocks": [1, 1], "txtfusion.refiner_blocks": [1, 1], "blocks": [1] * 4},
    "sdxl": {
        f"{stage}.1.transformer_blocks": [2, 2]
        for stage in ("input_blocks.3", "middle_block", "output_blocks.0", "output_blocks.1")
    },
    "sd35_medium": {"joint_blocks": [2, 1, 1]},
    "pixart": {"blocks": [2, 2]},
    "hy3d2": FLUX,
    "hy3d21": {"blocks": [2] * 3},
    "ace15": {"decoder.layers": [7, 2, 2, 2]},  # its encoders run first
    "seedvr2": {"blocks": [1, 1]},
    "ernie": {"layers": [1] * 4},
    "anima": WAN,
    "triposplat": {"noise_refiner": [1, 1], "context_refiner": [1, 1], "blocks": [1, 1]},
}
IMAGE_KEY_CALLS = {"wan21_i2v": 4, "wan_animate": 5, "wan_animate2": 8}

tiny = functools.cache(families.workload)


@pytest.fixture
def blocks_of_calls(comfy, monkeypatch):
    """The block of each call that reaches the policy."""
    policy, blocks = comfy.module("kernel.policy").Policy, []
    attend = policy.attend
    monkeypatch.setattr(
        policy, "attend", lambda self, site, *rest: blocks.append(site.block) or attend(self, site, *rest)
    )
    return blocks


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_is_covered_and_its_blocks_are_its_modules(comfy, blocks_of_calls, name):
    work, calls = families.workload(name), [count for counts in CALLS[name].values() for count in counts]
    plain = stock(work, steps=1)
    # All of TripoSplat's calls ask for exact attention.
    run = functools.partial(sample, comfy, work, {"steps": 1}, include_exact_calls=name == "triposplat")
    latent, summary = run()
    expected = [block for block, count in enumerate(calls) for _ in range(count)]
    assert blocks_of_calls == expected
    asks = IMAGE_KEY_CALLS.get(name, 0)
    assert (summary["int8_calls"], routes(summary).get(ASKS, 0)) == (len(expected) - asks, asks), summary["text"]
    assert 0 < distance(latent, plain) < 0.05 and summary["share_is_known"], summary["notes"]

    assert routes(run(exact_blocks="-1")[1])[EXACT] == calls[-1]
    latent, summary = run(exact_blocks="0--1")
    names = [f"{holder}.{index}" for holder, counts in CALLS[name].items() for index in range(len(counts))]
    assert [block["name"] for block in summary["blocks"]] == names and torch.equal(latent, plain)


def test_calls_that_ask_for_exact_attention_can_be_included(comfy):
    assert routes(sample(comfy, tiny("wan21_i2v"), {"steps": 1}, include_exact_calls=True)[1]) == {"fast": 12}


def test_ltx_guides_run_in_int8_while_the_guard_is_on(comfy):
    from comfy_extras.nodes_lt import LTXVAddGuide

    class Vae:
        downscale_index_formula = (8, 32, 32)

        def encode(self, pixels):
            return families.noise(1, 128, 1, 6, 6)

    work = tiny("ltx")
    guide = {"image": torch.zeros(1, 192, 192, 3), "frame_idx": 0, "strength": 0.6}
    positive, negative, latent = LTXVAddGuide.execute(work.positive, work.negative, Vae(), work.latent, **guide).args
    work = replace(work, positive=positive, negative=negative, latent=latent)
    result, summary = sample(comfy, work, {"steps": 1}, exact_blocks="1")
    assert routes(summary) == {"fast": 6, EXACT: 3} and 0 < distance(result, stock(work, steps=1)) < 0.03
    assert routes(sample(comfy, work, {"steps": 1}, max_error=0)[1]) == {"fast": 3, ASKS: 6}


def test_skipped_blocks_renumber_no_others(comfy, blocks_of_calls):
    from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

    work = tiny("ltx2")
    guided = SkipLayerGuidanceDiT.execute(work.model, 3.0, 0.0, 1.0, double_layers="0, 2")[0]
    summary = sample(comfy, work, {"steps": 1}, model=guided, exact_blocks="-1")[1]
    assert blocks_of_calls[::6] == [0, 1, 2, 3, 1, 3] and routes(summary)[EXACT] == 12


def test_a_block_that_calls_once_for_each_head_is_one_block(comfy, blocks_of_calls, monkeypatch):
    work = tiny("h3")
    from comfy.ldm.minimax import model as h3

    whole = h3.optimized_attention

    def by_heads(q, k, v, heads, **kwargs):
        q, k, v = q.take(), k.take(), v.take()
        return torch.cat([whole(q[:, [h]], k[:, [h]], v[:, [h]], 1, **kwargs) for h in range(heads)], dim=-1)

    monkeypatch.setattr(h3, "optimized_attention", by_heads)
    summary = sample(comfy, work, {"steps": 1}, exact_blocks="-1")[1]
    assert blocks_of_calls == sorted([0, 1, 2, 3] * 4) and routes(summary) == {"fast": 12, EXACT: 4}


def test_sdpa_is_taken_over_only_in_the_patched_models_call_and_thread(comfy):
    work, elsewhere = tiny("ernie"), []
    inputs = families.noise(3, 1, 2, 80, 64).unbind()

    def sdpa():
        return torch.nn.functional.scaled_dot_product_attention(*inputs)

    plain, expected = stock(work, steps=2), sdpa()
    projection = work.model.model.diffusion_model.layers[1].self_attention.to_q
    with (
        ThreadPoolExecutor(1) as pool,
        projection.register_forward_pre_hook(lambda *_: elsewhere.append(pool.submit(sdpa).result())),
    ):
        assert routes(sample(comfy, work, {"steps": 2})[1]) == {"fast": 8}
    assert len(elsewhere) == 2 and all(torch.equal(result, expected) for result in (*elsewhere, sdpa()))
    assert torch.equal(stock(work, steps=2), plain)


def test_a_model_that_uses_the_hook_meets_the_takeover_in_one_block_once(comfy):
    work, taken_over = tiny("wan_t2v"), []
    hooks = [
        block.ffn.register_forward_pre_hook(lambda _, args: taken_over.append(torch.overrides.has_torch_function(args)))
        for block in work.model.model.diffusion_model.blocks
    ]
    sample(comfy, work, {"steps": 2})
    for hook in hooks:
        hook.remove()
    assert taken_over == [True] + [False] * 7


def released_profile(comfy, work, precisions, scales=None, errors=None):
    """A profile as release 0.1 stored it."""
    level = {"sigma": 1.0, "precisions": precisions, "scales": scales or [1.0] * len(precisions)}
    level["errors"] = errors or [0.01] * len(precisions)
    model = {"ltx2": ("LTXAV", 6, 128), "sd35_medium": ("SD3", 3, 192)}[work]
    stored = {"format": "int8-attention-profile", "version": 1, "error_budget": 0.03, "levels": [level]}
    stored["model"] = dict(zip(("family", "blocks", "width"), model, strict=True))
    return {"schedule": comfy.run("Int8Schedule", scales=json.dumps(stored))[0], "timestep_scales": True}


@pytest.fixture
def sites(comfy, monkeypatch):
    """By block, the least precision and the scale that the policy was given."""
    policy, seen = comfy.module("kernel.policy").Policy, {}
    attend = policy.attend

    def watch(self, site, *rest):
        seen[site.block] = (site.least, site.k_range)
        return attend(self, site, *rest)

    monkeypatch.setattr(policy, "attend", watch)
    return seen


def test_a_released_ltx2_profile_had_two_entries_for_each_block(comfy, sites):
    precisions = ["fast", "fast", "stock", "fast", "fast", "accurate", "fast", "fast"]
    scales = [0.9, 1.0, 1.0, 1.0, 0.8, 0.8, 0.9, 0.7]
    errors = [0.01, None, 0.2, 0.01, 0.01, 0.04, 0.035, 0.01]
    widgets = released_profile(comfy, "ltx2", precisions, scales, errors)
    assert sample(comfy, tiny("ltx2"), {"steps": 1}, **widgets)[1]["level"] == "ok"
    assert sites == {0: ("fast", 0.9), 1: ("stock", 1.0), 2: ("accurate", 0.8), 3: ("accurate", 1.0)}
    sample(comfy, tiny("ltx2"), {"steps": 1}, profile_scales=False, **widgets)
    assert sites == {0: ("fast", 1.0), 1: ("stock", 1.0), 2: ("accurate", 1.0), 3: ("accurate", 1.0)}


def test_a_released_sd35_profile_had_an_entry_for_each_second_attention(comfy, sites):
    widgets = released_profile(comfy, "sd35_medium", ["fast", "accurate", "fast", "stock"])
    sample(comfy, tiny("sd35_medium"), {"steps": 1}, **widgets)
    assert [least for least, _ in sites.values()] == ["accurate", "fast", "stock"]


def test_entries_that_cannot_be_placed_err_on_the_exact_side(comfy, sites):
    widgets = released_profile(comfy, "ltx2", ["fast"] * 6 + ["accurate"])
    summary = sample(comfy, tiny("ltx2"), {"steps": 1}, **widgets)[1]
    assert routes(summary) == {"accurate": 24} and any("7 entries" in note for note in summary["notes"])
