import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.calls import forms

from .engines import Engine

SCALES = torch.tensor([1.0, 0.5, 0.75])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(forms, "attention", kernel.reference_attention)
    return Engine(request.param, "fast")


def test_forward_and_no_scales(engine):
    q, k, v = engine.inputs(1, 2, 100, 150, 128)
    plain = engine(q, k, v)
    assert torch.equal(kernel.int8_attention_forward(q, k, v), plain)
    assert torch.equal(kernel.int8_attention(q, k, v, None, 999, False), plain)
    assert torch.equal(kernel.int8_attention(q, k, v, torch.empty(0), 999, False), plain)


def test_scales_by_position_and_keyword(engine):
    q, k, v = engine.inputs(1, 2, 100, 150, 128)
    for scales in (SCALES, SCALES.to(engine.device)):
        assert torch.equal(kernel.int8_attention(q, k, v, scales, 1, True), engine(q, k, v, k_range=0.5, causal=True))
        out = kernel.int8_attention(Q=q, K=k, V=v, timestep_scales=scales, timestep=2, causal=False)
        assert torch.equal(out, engine(q, k, v, k_range=0.75))


@pytest.mark.parametrize(
    ("scales", "timestep", "argument"),
    [
        *((SCALES, timestep, "timestep") for timestep in (3, -1, 1.0, True, None)),
        *((scales, 0, "timestep_scales") for scales in (SCALES.half(), SCALES[None], [1.0])),
    ],
)
def test_bad_scales_and_timesteps(scales, timestep, argument):
    with pytest.raises(kernel.AttentionError, match=argument) as error:
        kernel.int8_attention(*Engine("cpu", "fast").inputs(1, 1, 4, 4, 64), scales, timestep, False)
    assert error.value.argument == argument
