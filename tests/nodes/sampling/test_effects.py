"""Every setting says what it did."""

import json

import pytest
import torch
from host import models
from host.patches import distance, routes, sample, spy, stock

SPARSE, STEPS = {"sparsity": "balanced", "min_tokens": 72}, {"steps": 2}


@pytest.fixture
def density(comfy, monkeypatch):
    """Sparse calls are exact, and report the density that this list holds."""
    given = [0.3]

    def sparse(q, k, v, mask, **keywords):
        return comfy.module("kernel").exact_attention(q, k, v, mask).to(q.dtype), q.new_full(q.shape[:2], given[0])

    monkeypatch.setattr(comfy.module("kernel.policy.engine"), "reference_sparse_attention", sparse)
    return given


def scales(comfy, text):
    return {"schedule": comfy.run("Int8Schedule", scales=text)[0], "timestep_scales": True}


def profile(comfy, work, precisions):
    levels = [{"sigma": sigma, "precisions": precisions, "scales": [1, 1], "errors": [0.01] * 2} for sigma in (1, 0.1)]
    model = vars(comfy.module("nodes.schedules.profile").ModelId.of(work.model.model))
    stored = {"format": "int8-attention-profile", "version": 1, "error_budget": 0.03, "levels": levels, "model": model}
    return scales(comfy, json.dumps(stored))


def said(comfy, work, **widgets):
    summary = sample(comfy, work, STEPS, **widgets)[1]
    json.dumps(summary, allow_nan=False)
    return summary["level"], " ".join(summary["notes"])


@pytest.mark.parametrize(
    ("widgets", "why"),
    [
        ({"sparse_warm_up": 1.0}, "the warm-up runs dense"),
        ({"dense_last_steps": 2}, "dense_last_steps covers"),
        ({"dense_blocks": "0-1"}, "dense_blocks lists"),
        ({"min_tokens": 999}, "shorter than min_tokens"),
        ({"exact_blocks": "0-1"}, "listed in exact_blocks"),
    ],
)
def test_sparsity_that_never_ran_says_why(comfy, wan, widgets, why):
    level, notes = said(comfy, wan, **SPARSE | widgets)
    assert level == "warning" and f"Sparsity did nothing: {why}" in notes


def test_advice_goes_once_it_is_followed(comfy, wan, density):
    level, notes = said(comfy, wan, **SPARSE, sparse_warm_up=0.2)
    assert level == "ok" and "41% of the work: the warm-up runs dense, at a higher precision. A warm-up of 0" in notes
    assert said(comfy, wan, **SPARSE) == ("ok", "")
    density[0] = 1.0
    level, notes = said(comfy, wan, **SPARSE)
    assert level == "warning" and 'gained nothing: it had to compute 100% of the tiles. Try "aggressive"' in notes
    assert "aggressive" not in said(comfy, wan, **SPARSE | {"sparsity": "aggressive"})[1]
    assert "Raise the tolerance" in said(comfy, wan, **SPARSE, sparse_tolerance=0.3)[1]
    assert said(comfy, wan) == ("ok", "")


def test_sparsity_does_not_blame_the_video_for_calls_that_it_never_saw(comfy, wan):
    model = wan.model.clone()
    for block in range(2):
        model.add_object_patch(f"diffusion_model.blocks.{block}.self_attn.forward", lambda x, *_, **__: x)
    notes = " ".join(sample(comfy, wan, STEPS, model=model, **SPARSE)[1]["notes"])
    assert "Sparsity did nothing in the calls that reached INT8 Attention: shorter than min_tokens." in notes
    assert "Change that" not in notes


def test_a_schedule_says_where_it_applied(comfy, wan, density):
    assert said(comfy, wan, **scales(comfy, "1, 0.9")) == ("ok", "The schedule's scales applied to 50% of the work.")
    level, notes = said(comfy, wan, **scales(comfy, "1"))
    assert level == "warning" and "The schedule changed nothing" in notes
    level, notes = said(comfy, wan, **scales(comfy, "0.9"), **SPARSE)
    assert level == "warning" and "scales did nothing in 82% of the work: sparse calls take none" in notes


def test_a_profile_says_what_it_raised(comfy, wan):
    raised = "The profile raised the precision of 50% of the work."
    assert said(comfy, wan, **profile(comfy, wan, ["fast", "accurate"])) == ("ok", raised)
    assert "The profile changed nothing" in said(comfy, wan, **profile(comfy, wan, ["fast"] * 2))[1]
    level, notes = said(comfy, wan, **profile(comfy, wan, ["accurate"] * 2), **SPARSE)
    assert level == "warning" and "Sparsity did nothing: the profile raises the precision" in notes


def test_a_run_without_room_for_sparsity_goes_on_dense_and_says_so(comfy, wan, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("the card is full")

    spy(comfy, monkeypatch, full, "reference_sparse_attention")
    latent, summary = sample(comfy, wan, STEPS, **SPARSE)
    assert torch.equal(latent, sample(comfy, wan, STEPS, min_tokens=72)[0])
    assert summary["level"] == "warning" and "Memory ran out in 4 of the calls" in summary["notes"][0]


@pytest.mark.gpu
def test_a_short_video_on_the_card_says_that_it_is_too_short(comfy):
    work = models.workload("wan", ((1, 16, 3, 60, 104), 512, 4096), dim=1536, ffn_dim=1536, num_heads=12)
    latent, summary = sample(comfy, work, STEPS, engine="auto", min_tokens=1024, sparsity="balanced")
    assert routes(summary)["fast"] == 4 and distance(latent, stock(work, **STEPS)) < 0.05
    assert summary["level"] == "warning" and "Sparsity did nothing: the calls are too short" in summary["notes"][0]
