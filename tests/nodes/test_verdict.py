"""The card check's verdict, from made-up measurements."""

import itertools

import pytest
import torch

from int8_attention.bench import doctor
from int8_attention.bench.results import Cell, Results, Row, Timing
from int8_attention.bench.shapes import SHAPES
from int8_attention.nodes.verdict import cannot_run, judge, send_report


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


def judged(measured, is_taken=lambda shape: True, faults=(), not_run=()):
    return judge(measured, [*(row.shape for row in measured.rows), *map(SHAPES.get, not_run)], is_taken, dict(faults))


def test_it_names_the_gain_the_models_and_the_settings():
    measured = results(flux=(1, 1.6, 2, 1.5), ltx=(2, 4, 3, 1), sd15=(1, 2, 1, 2), sana=(2, 2, 1, 2))
    verdict = judged(measured, lambda shape: shape.name in ("flux", "sd15"))
    assert verdict.outcome == "faster" and verdict.title == (
        "INT8 attention is 1.50x to 2.00x as fast as PyTorch attention, which you use now, on some models"
    )
    advice = " ".join(verdict.advice)
    for part in (
        "2.00x on Flux, 1.50x on LTX.",
        "For LTX, set min_tokens to 1",
        'choose "accurate": 1.25x on Flux.',
        "gains nothing, or raise min_tokens: 1.00x on SD1.5.",
        "by itself, since they gain nothing: 0.50x on Sana.",
        'set sparsity to "balanced" and min_tokens to 1',
        "On LTX, SageAttention is faster still.",
    ):
        assert part in advice
    assert "On Flux" not in advice
    assert "every workflow" not in advice and "every workflow" in " ".join(judged(results(flux=(1, 2, 3))).advice)


def test_sparsity_is_advised_only_for_video_and_only_if_it_works():
    def advises(*arguments, **keywords):
        return "balanced" in " ".join(judged(*arguments, **keywords).advice)

    assert advises(results(ltx=(1, 2, 3)))
    assert not advises(results(flux=(1, 2, 3))) and not advises(results(**{"wan-cross": (1, 2, 3)}))
    assert not advises(results(ltx=(1, 2, 3)), faults={"sparsity": "why"})
    assert not advises(results(ltx=(1, 2, 3), **{"wan-480p": ("OOM", "OOM", 3)}))


@pytest.mark.parametrize(
    ("measured", "keywords", "outcome", "title"),
    [
        (results("sage", flux=(1, 2, 3, 1)), {}, "no faster", "no faster here than SageAttention, which you use now"),
        (
            results(flux=(1, "FAIL", 3), ltx=("ERROR", 2, 3)),
            {},
            "failed",
            "failed its check on this card, on Flux, LTX",
        ),
        (results(flux=(1, 2, "OOM")), {}, "incomplete", "Flux could not be compared"),
        (results(), {"not_run": ["flux"]}, "incomplete", "Flux could not be compared"),
        (results(flux=(1, 2, 2), ltx=("OOM", 2, 3)), {}, "incomplete", "out of memory on LTX. Otherwise, INT8 att"),
        (results(flux=(1, 2, 2)), {"faults": {"float32": "why"}}, "incomplete", "float32 did not pass the self-check"),
    ],
)
def test_the_light_is_green_only_for_a_measured_gain_with_nothing_missing(measured, keywords, outcome, title):
    verdict = judged(measured, **keywords)
    assert title in verdict.title and verdict.advice and verdict.outcome == outcome


def test_no_shape_is_left_out_whatever_happened_to_it():
    fates = [
        (1, 2, 3),
        (3, 3, 1),
        ("OOM", "OOM", 3),
        (1, "OOM", 3),
        (1, 2, "OOM"),
        (1, 2, "SKIP"),
        ("FAIL", 2, 3),
        None,
    ]
    for flux, ltx in itertools.product(fates, repeat=2):
        both = {"flux": flux, "ltx": ltx}
        ran = {name: fate for name, fate in both.items() if fate}
        verdict = judged(results(**ran), not_run=both.keys() - ran.keys())
        for name, fate in (("Flux", flux), ("LTX", ltx)):
            if fate not in fates[:2]:
                assert any(line.startswith(f"{name}: ") for line in verdict.advice), both
                assert verdict.outcome == "failed" or (verdict.outcome == "incomplete" and name in verdict.title), both


def test_reports_go_to_the_repository_that_the_project_names(monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "PROJECT", tmp_path / "pyproject.toml")
    assert "the repository that you installed this from" in send_report()
    doctor.PROJECT.write_bytes(b'[project.urls]\r\nRepository = "https://example.org/pack"\r\n')
    assert "issue tracker of https://example.org/pack" in send_report()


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
