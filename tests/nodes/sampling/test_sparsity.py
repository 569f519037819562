"""The node's sparse route in real sampler runs."""

from dataclasses import replace

import pytest
import torch
from host import families, models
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
        ({"steps": 4}, 0.0, 0),
        ({"steps": 4}, 0.001, 1),
        ({"steps": 4, "start_step": 2}, 0.5, 0),
        ({"steps": 4, "start_step": 1}, 0.5, 1),
        ({"steps": 4}, 0.5, 2),
        ({"steps": 4}, 1.0, 4),
        ({"steps": 3, "denoise": 0.5}, 0.2, 0),
        ({"steps": 3, "sampler": "dpm_2"}, 0.0, 0),
    ],
    ids=str,
)
def test_the_warm_up_is_dense_and_accurate(comfy, wan, sampling, warm_up, dense):
    counts = routes(sample(comfy, wan, sampling, sparse_warm_up=warm_up, **SELF_ATTENTION)[1])
    assert (counts.get("accurate", 0), counts.get(SPARSE, 0)) == (2 * dense, counts[SHORT] - 2 * dense)


def test_sparsity_is_off_by_default_and_each_step_has_its_own_tolerance(comfy, wan, calls):
    tolerance_at = comfy.module("kernel").tolerance_at
    assert sample(comfy, wan)[1]["density"] is None and not calls
    for widgets, name in (
        ({"sparsity": "balanced"}, "balanced"),
        ({"sparsity": "aggressive"}, "aggressive"),
        ({"sparsity": "balanced", "sparse_tolerance": 0.045}, 0.045),
    ):
        calls.clear()
        sample(comfy, wan, {"steps": 2}, max_error=0, **widgets)
        expected = 4 * [tolerance_at(name, 0, 0.5)] + 4 * [tolerance_at(name, 0.5, 1)]
        assert [call["tolerance"] for call in calls] == pytest.approx(expected)


def test_a_layer_keeps_its_seed_through_the_run_and_both_prompts_share_it(comfy, wan, calls):
    split = replace(wan, negative=models.conditioning(7, 4096, seed=3))

    def draws(work, **sampling):
        calls.clear()
        sample(comfy, work, sampling, max_error=0, **SELF_ATTENTION)
        return [(call["seed"], call["step"]) for call in calls]

    first = draws(wan)
    seeds = [seed for seed, _ in first[:2]]
    assert first == [(seed, step) for step in range(4) for seed in seeds] and len(set(seeds)) == 2
    assert draws(split, cfg=3.0) == [draw for step in range(4) for draw in 2 * first[2 * step : 2 * step + 2]]
    assert set(draws(wan, seed=2**64 - 1)).isdisjoint(first)


@pytest.mark.parametrize(("steps", "split", "last"), [(4, 2, 0), (4, 2, 1), (4, 3, 2), (7, 2, 6)])
def test_two_samplers_draw_as_one_would(comfy, wan, calls, steps, split, last):
    def draws(*parts):
        calls.clear()
        for part in parts:
            sample(comfy, wan, {"steps": steps, **part}, dense_last_steps=last, **SELF_ATTENTION)
        return [(call["seed"], call["step"]) for call in calls], [call["tolerance"] for call in calls]

    whole, tolerances = draws({})
    assert len(whole) == 2 * (steps - last)
    assert draws({"last_step": split}, {"start_step": split}) == (whole, pytest.approx(tolerances, rel=0.01))


def test_dense_last_steps_and_blocks_stay_in_int8(comfy, wan, calls):
    summary = sample(comfy, wan, dense_last_steps=1, dense_blocks="-1", **SELF_ATTENTION)[1]
    assert routes(summary) == {SPARSE: 3, "fast": 5, SHORT: 8} and [call["step"] for call in calls] == [0, 1, 2]
    assert "dense_blocks names 2" in sample(comfy, wan, dense_blocks="2", **SELF_ATTENTION)[1]["notes"][0]


@pytest.mark.parametrize("name", ["ernie", "hv15", "qwen", "kontext", "chroma", "sd35_medium", "h3", "krea2"])
def test_the_kernel_is_told_at_which_end_the_text_stands(comfy, monkeypatch, name):
    work, engine, seen = families.workload(name), comfy.module("kernel.policy.engine"), []

    def note(q, k, v, mask, text_last, **keywords):
        seen.append((v, text_last))
        return comfy.module("kernel").exact_attention(q, k, v, mask).to(q.dtype), torch.ones(q.shape[:2])

    monkeypatch.setattr(engine, "reference_sparse_attention", note)
    first_calls = []
    for prompt in (work.positive, work.negative):
        seen.clear()
        sample(comfy, replace(work, positive=prompt), {"steps": 1}, sparsity="balanced", min_tokens=40)
        first_calls.append(seen[0])
    (one, text_last), (other, _) = first_calls
    differs = (one != other).any(3).any(1)[0]  # before the first joint attention, only the text does
    assert (bool(differs[:16].any()), bool(differs[-16:].any())) == (not text_last, text_last)


@pytest.mark.parametrize(
    ("bad_calls", "ends", "note"), [(1, SPARSE, "a tighter tolerance"), (2, "fast", "dense attention")]
)
def test_the_guard_tightens_a_layer_and_then_sends_it_dense(comfy, wan, monkeypatch, bad_calls, ends, note):
    calls = spy(comfy, monkeypatch, lambda out, n, _: n < bad_calls and out.mul_(1.5), "reference_sparse_attention")
    latent, summary = sample(comfy, wan, sparse_tolerance=0.03, **SELF_ATTENTION)
    first = comfy.module("kernel").tolerance_at(0.03, 0, 0.25)
    assert [call["tolerance"] for call in calls[:3]] == pytest.approx([first, first / 2, first])
    assert [(move["block"], move["step"]) for move in summary["demoted"]] == [(0, 1)] * bad_calls
    assert summary["demoted"][-1]["to"] == ends and summary["notes"][-1].endswith(
        f"block 0, and switched to {note} there."
    )
    assert routes(summary)[SPARSE] == (8 if ends == SPARSE else 4) and distance(latent, stock(wan)) < 0.02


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
    assert sparse == [(32760, 6)] and 0 < summary["density"] <= 1, summary["text"]
    assert 0 < distance(latent, stock(work, steps=3)) < 0.08
    assert torch.equal(sample(comfy, work, {"steps": 3}, engine="auto", sparsity="aggressive")[0], latent)
