"""The card check's verdict, from made-up measurements."""

import pytest
import torch

from int8_attention.bench.results import Cell, Results, Row, Timing
from int8_attention.bench.shapes import SHAPES
from int8_attention.nodes.verdict import cannot_run, judge


def results(baseline="pytorch", **times_by_shape):
    """Each shape has the times of fast, accurate, pytorch and sage, or a status in place of one."""

    def cell(name, time):
        kind = "ours" if name.startswith("int8") else "dense"
        return (
            Cell(name, kind, time, "why")
            if isinstance(time, str)
            else Cell(name, kind, "PASS", timing=Timing.of([time], [1]))
        )

    names = ("int8-fast", "int8-accurate", "pytorch", "sage")
    rows = [Row(SHAPES[shape], "bf16", list(map(cell, names, times))) for shape, times in times_by_shape.items()]
    return Results({}, baseline, rows=rows)


def test_it_names_the_gain_the_models_and_the_settings():
    measured = results(flux=(1, 1.6, 2, 1.5), ltx=(2, 4, 3, 1), sd15=(1, 2, 1, 2), sana=(2, 2, 1, 2))
    verdict = judge(measured, lambda shape: shape.name in ("flux", "sd15"), {})
    assert verdict.helps and verdict.title == (
        "INT8 attention is 1.50x to 2.00x as fast as PyTorch attention, which you use now, on some models"
    )
    advice = " ".join(verdict.advice)
    for part in (
        "2.00x on Flux, 1.50x on LTX.",
        "For LTX, set min_tokens to 1",
        'choose "accurate": 1.25x on Flux.',
        "gains nothing, or raise min_tokens: 1.00x on SD1.5.",
        "by itself, since they gain nothing: 0.50x on Sana.",
        'set sparsity to "balanced"',
        "On LTX, SageAttention is faster still.",
    ):
        assert part in advice
    assert "On Flux" not in advice


def test_sparsity_is_advised_only_for_video_and_only_if_it_works():
    def advice(measured, faults):
        return " ".join(judge(measured, lambda shape: True, faults).advice)

    assert "sparsity" not in advice(results(flux=(1, 2, 3)), {})
    broken = advice(results(ltx=(1, 2, 3)), {"sparsity": "why"})
    assert "does without sparsity" in broken and "balanced" not in broken


@pytest.mark.parametrize(
    ("measured", "title"),
    [
        (results("sage", flux=(1, 2, 3, 1)), "no faster here than SageAttention, which you use now"),
        (results(flux=(1, "FAIL", 3)), "failed its check"),
        (results(flux=(1, 2, 3), ltx=("ERROR", 2, 3)), "failed its check"),
        (results(flux=(1, 2, "OOM")), "Nothing could be compared"),
        (results(), "Nothing could be compared"),
    ],
)
def test_the_light_is_green_only_for_a_measured_gain(measured, title):
    verdict = judge(measured, lambda shape: True, {})
    assert title in verdict.title and verdict.advice and not verdict.helps


@pytest.mark.parametrize(
    ("device", "cuda", "hip", "cause"),
    [
        ("cpu", None, None, "a torch without NVIDIA support"),
        ("cpu", "13.0", None, "running on the CPU"),
        ("mps", None, None, "not running on an NVIDIA card"),
        ("cuda", None, "6.4", "not running on an NVIDIA card"),
        ("cuda", "13.0", None, "the kernel's reason"),
    ],
)
def test_why_it_cannot_run(monkeypatch, device, cuda, hip, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert cannot_run(torch.device(device), "the kernel's reason.").title.endswith(cause)
