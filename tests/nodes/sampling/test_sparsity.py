"""The node's sparse route in real sampler runs."""

from dataclasses import replace

import pytest
import torch
from host import models
from host.patches import distance, routes, sample, spy, stock

SPARSE, SHORT = "sparse fast", "shorter than min_tokens"
SELF_ATTENTION = {"sparsity": "balanced", "min_tokens": 72}


@pytest.fixture
def calls(comfy, monkeypatch):
    return spy(comfy, monkeypatch, name="reference_sparse_attention")


@pytest.mark.parametrize(
    ("sampling", "warm_up", "dense"),
    [
        ({"steps": 10}, 0.2, 2),
        ({"steps": 5}, 0.2, 1),
        ({"steps": 6}, 0.2, 2),
        ({"steps": 4}, 0.0, 1),
        ({"steps": 4}, 0.5, 2),
        ({"steps": 4}, 1.0, 4),
        ({"steps": 3, "denoise": 0.5}, 0.2, 1),
        ({"steps": 3, "sampler": "dpm_2"}, 0.0, 2),  # both calls of the first step
    ],
    ids=str,
)
def test_the_warm_up_is_dense_and_accurate(comfy, wan, sampling, warm_up, dense):
    counts = routes(sample(comfy, wan, sampling, sparse_warm_up=warm_up, **SELF_ATTENTION)[1])
    assert (counts["accurate"], counts.get(SPARSE, 0)) == (2 * dense, counts[SHORT] - 2 * dense)


def test_sparsity_is_off_by_default_and_the_tolerance_is_the_presets_or_the_users(comfy, wan, calls):
    presets = comfy.module("kernel").TOLERANCES
    assert sample(comfy, wan)[1]["density"] is None and not calls
    for widgets, tolerance in (
        ({"sparsity": "balanced"}, presets["balanced"]),
        ({"sparsity": "aggressive"}, presets["aggressive"]),
        ({"sparsity": "balanced", "sparse_tolerance": 0.045}, 0.045),
    ):
        calls.clear()
        sample(comfy, wan, {"steps": 2}, max_error=0, **widgets)
        assert {call["tolerance"] for call in calls} == {tolerance}


def test_draws_follow_the_seed_the_noise_level_and_the_block_and_both_prompts_share_them(comfy, wan, calls):
    split = replace(wan, negative=models.conditioning(7, 4096, seed=3))

    def draws(work, **sampling):
        calls.clear()
        sample(comfy, work, sampling, max_error=0, **SELF_ATTENTION)
        return [call["seed"] for call in calls]

    first = draws(wan)
    assert len(set(first)) == 6 and all(0 <= seed < 2**63 for seed in first)
    assert draws(wan, cfg=3.0) == first and draws(wan, start_step=1) == first[2:]
    assert draws(split, cfg=3.0) == [seed for step in range(3) for seed in 2 * first[2 * step : 2 * step + 2]]
    assert set(draws(wan, seed=2**64 - 1)).isdisjoint(first)


@pytest.mark.parametrize(("bad_calls", "ends", "note"), [(1, SPARSE, "a tighter tolerance"), (2, "fast", "fast")])
def test_the_guard_tightens_a_layer_and_then_sends_it_dense(comfy, wan, monkeypatch, bad_calls, ends, note):
    calls = spy(comfy, monkeypatch, lambda out, n, _: n < bad_calls and out.mul_(1.5), "reference_sparse_attention")
    latent, summary = sample(comfy, wan, sparse_tolerance=0.03, **SELF_ATTENTION)
    assert [call["tolerance"] for call in calls[:3]] == [0.03, 0.015, 0.03]
    assert [(move["block"], move["step"]) for move in summary["demoted"]] == [(0, 2)] * bad_calls
    assert summary["demoted"][-1]["to"] == ends and summary["notes"] == [
        f"Too inaccurate, and moved to {note}: block 0."
    ]
    assert routes(summary)[SPARSE] == (6 if ends == SPARSE else 3) and distance(latent, stock(wan)) < 0.02


@pytest.mark.parametrize("max_error", [0, 0.1])
def test_the_summary_shows_the_density_and_the_measured_error(comfy, wan, monkeypatch, max_error):
    engine = comfy.module("kernel.policy.engine")

    def sparse(q, k, v, mask, **keywords):
        result = 1.04 * comfy.module("kernel").exact_attention(q, k, v, mask)
        return result.to(q.dtype), torch.tensor([[0.2, 0.4]], device=q.device)

    monkeypatch.setattr(engine, "reference_sparse_attention", sparse)
    summary = sample(comfy, wan, max_error=max_error, sparse_tolerance=0.05, **SELF_ATTENTION)[1]
    assert (summary["density"], summary["sparse_error"]) == pytest.approx((0.3, 0.04), abs=0.002)


@pytest.mark.gpu
def test_video_runs_sparse_on_the_kernel_and_repeats_itself(comfy):
    work = models.real_width("wan", blocks=2)
    latent, summary = sample(comfy, work, {"steps": 3}, engine="auto", sparsity="aggressive")
    sparse = [(row["shape"][3], row["calls"]) for row in summary["int8"] if row["sparse"]]
    assert sparse == [(32760, 4)] and 0 < summary["density"] <= 1, summary["text"]
    assert 0 < distance(latent, stock(work, steps=3)) < 0.08
    assert torch.equal(sample(comfy, work, {"steps": 3}, engine="auto", sparsity="aggressive")[0], latent)
