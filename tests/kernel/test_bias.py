"""A bias spoils a video far sooner than noise of the same size, so it is tested apart from the error."""

from dataclasses import replace

import pytest
import torch

from int8_attention.kernel.reference import weights

from .engines import Engine, all_engines, oracle


def gain(engine, sharpness, dim=128):
    """The part of the error that scales the result's distance from V's mean."""
    q, k, v = engine.inputs(1, 4, 1024, 2048, dim, dtype=torch.float32)
    q = sharpness * q
    away = oracle(q, k, v) - v.mean(2, keepdim=True)
    # Rounding Q and K adds noise of the limit's size, of which `accurate` has the same.
    exact = replace(engine, precision="accurate").reference(q, k, v)
    return abs(((engine(q, k, v) - exact) * away).sum() / away.square().sum())


@all_engines
@pytest.mark.parametrize("sharpness", [0.5, 1, 2, 4])
@pytest.mark.parametrize("dim", [64, 128])
def test_rounding_the_weights_neither_sharpens_nor_flattens(engine, sharpness, dim):
    if (engine.device, engine.precision) == ("cpu", "accurate"):
        pytest.skip("it is the yardstick")
    assert gain(engine, sharpness, dim) < 0.0008


def test_without_the_nudges_it_would(monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_NUDGE", 0.0)
    monkeypatch.setattr(weights, "NUDGE_SPAN", 0.0)
    assert gain(Engine("cpu", "fast"), 2) > 0.004


@all_engines
def test_no_place_in_a_tile_is_favoured(engine):
    # Each channel of the output is the weight of one place in the tiles.
    q, k, _ = engine.inputs(1, 1, 2048, 2048, 128, dtype=torch.float32)
    v = torch.eye(128, device=q.device).repeat(1, 1, 16, 1)
    by_place = engine(2 * q, k, v).mean(2) / oracle(2 * q, k, v).mean(2)
    assert by_place.std() < 0.003
