"""What the report's headline says beside a speed-up."""

import json

import pytest

from int8_attention.nodes.timing.report import Report
from int8_attention.nodes.timing.statistics import step_statistics

SETTINGS = {"model": "Flux", "patched_weights": 0, "sampler": "euler", "cfg": [1.0], "sigmas": [1, 0.6, 0.3, 0]}


def routing(calls, kernel="sm_89 mma.sync"):
    return {"int8_calls": calls, "declined_calls": 9 - calls, "kernels": [kernel], "int8": [], "declined": []}


def run(ms, attention_ms, steps=3, **changes):
    attention = dict.fromkeys(("share", "quantization_ms_per_step", "kernel_ms_per_step")) | {
        "ms_per_step": attention_ms
    }
    return {
        **dict.fromkeys(("prompt_id", "sampler_node", "routing", "peak_vram_bytes", "replayed", "matched_by")),
        **{"device": "A card", "measured_at": "", "latent_shape": [1, 4, 8, 8], "evaluations": 3, "settings": SETTINGS},
        **{"step_ms": [ms] * steps, "statistics": step_statistics([ms] * steps)},
        **{"attention_mode": "share", "attention": attention, **changes},
    }


STOCK = run(150, 100)


@pytest.mark.parametrize(
    ("baseline", "changes", "caveat"),
    [
        (STOCK, {}, None),
        (STOCK, {"routing": None}, "no call ran in INT8"),
        (STOCK, {"routing": routing(0)}, "no call ran in INT8"),
        (STOCK, {"routing": routing(9, "reference")}, "INT8 ran on the slow reference engine"),
        (STOCK | {"routing": routing(1)}, {}, "the baseline ran in INT8 too"),
        (STOCK, {"settings": SETTINGS | {"cfg": [4.0], "sampler": "heun"}}, "the runs differ in sampler and cfg"),
        (STOCK, {"latent_shape": [1, 4, 8, 4]}, "the runs differ in latent size"),
        (STOCK, {"steps": 1}, "warm-up is included"),
        (run(150, 60), {}, "most of that was gained outside attention"),
    ],
)
def test_a_speedup_that_is_not_int8s_says_so_in_its_headline(baseline, changes, caveat):
    report = Report(run(100, 50, **{"routing": routing(9)} | changes), baseline, wants_baseline=True)
    assert report.title == "100.0 ms per step, 1.50x baseline speed" + (f", but {caveat}" if caveat else "")
    assert json.loads(report.json())["caveats"] == [caveat] * bool(caveat)
    assert report.title in report.markdown() and report.panel()["doubtful"] == bool(caveat)


def test_steps_of_unlike_speed_put_the_average_in_the_headline():
    step_ms = [150, 150, 50, 50, 50]
    sparse = routing(9) | {"int8": [{"precision": "fast", "sparse": True, "shape": [1, 2, 9, 9, 64], "calls": 9}]}
    report = Report(run(50, 25, step_ms=step_ms, statistics=step_statistics(step_ms), routing=sparse), STOCK, True)
    assert report.title == "50.0 ms per step, 3.00x baseline speed (2.00x on average)"
    assert "INT8 sparse fast" in report.text()


def test_a_run_is_no_baseline_for_itself():
    assert Report(STOCK, STOCK, wants_baseline=True).title.endswith("but the baseline is this very run")
