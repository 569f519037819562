"""What the report says of a run beside its baseline."""

import json

import pytest

from int8_attention.nodes.comparison.visibility import Visibility
from int8_attention.nodes.timing.report import Report
from int8_attention.nodes.timing.statistics import step_statistics

SETTINGS = {"model": "Wan", "patched_weights": 0, "sampler": "euler", "cfg": [1.0], "sigmas": [1, 0.6, 0.3, 0]}
WORK = {"evaluations": 3, "model_calls": 6, "attention_calls": 64, "attention_values": 6400}
VIDEO, IMAGE = [1, 16, 21, 60, 104], [1, 16, 1, 256, 256]


def int8(precision="fast", sparsity="off", calls=9, share=1.0, tokens=32760, kernel="sm_89 mma.sync", sparse=None):
    sparse = sparsity != "off" if sparse is None else sparse
    route = {"precision": precision, "sparse": sparse, "scale": None}
    route["detour"] = "too short for sparsity" if sparsity != "off" and not sparse else None
    rows = [route | {"shape": [1, 12, tokens, tokens, 128], "calls": calls}]
    routing = {"int8_calls": calls, "declined_calls": 9 - calls, "int8_share": share, "kernels": [kernel]}
    return {
        "routing": routing | {"int8": rows * bool(calls), "declined": [], "density": 0.3 if sparse else None},
        "int8_settings": {"precision": precision, "sparsity": sparsity},
    }


def run(ms, attention_ms, step_ms=None, **changes):
    step_ms = step_ms or [ms] * 3
    attention = {"share": attention_ms / ms, "ms_per_step": attention_ms}
    return {
        **dict.fromkeys(("prompt_id", "routing", "int8_settings", "peak_vram_bytes", "replayed", "matched_by")),
        **{"sampler_node": None, "device": "A card", "measured_at": "", "seed": 1, "latent_shape": VIDEO, **WORK},
        **{"settings": SETTINGS, "step_ms": step_ms, "statistics": step_statistics(step_ms), "attention_mode": "share"},
        "attention": attention | dict.fromkeys(("quantization_ms_per_step", "kernel_ms_per_step")),
        **changes,
    }


STOCK = run(150, 100)


def judged(changes=None, seen=Visibility.FAINT, baseline=STOCK, ms=100, attention_ms=50):
    return Report(run(ms, attention_ms, **int8() | (changes or {})), baseline, True, seen)


def test_a_gain_in_attention_alone_is_credited_in_every_form():
    report = judged()
    assert report.title == "1.50x as fast: 100.0 ms a step, against 150.0 ms"
    stored = json.loads(report.json())
    assert (stored["speedup"], stored["caveats"], stored["verdict"]["credited"]) == (1.5, [], True)
    assert stored["verdict"]["cause"].startswith("INT8. ") and "from 100.0 ms to 50.0 ms" in stored["verdict"]["cause"]
    assert stored["verdict"]["picture"].startswith("Hard to see") and not report.panel()["doubtful"]
    for part in ("speed", "cause", "picture", "advice"):
        assert all(stored["verdict"][part] in page for page in (report.text(), report.markdown()))


@pytest.mark.parametrize(
    ("baseline", "changes", "caveat", "remedy"),
    [
        (STOCK, {"routing": None, "int8_settings": None}, "no call ran in INT8", "Put INT8 Attention on"),
        (STOCK, {"routing": None}, "no call ran in INT8", "Read why"),
        (STOCK, int8(calls=0), "no call ran in INT8", "Read why"),
        (STOCK, int8(kernel="reference"), "INT8 ran on the slow reference engine", 'engine to "auto"'),
        (STOCK | int8(calls=1), {}, "the baseline ran in INT8 too", "off the baseline"),
        (
            STOCK,
            {"settings": SETTINGS | {"cfg": [4.0], "sampler": "heun"}},
            "the runs differ in sampler and cfg",
            "the same sampler and cfg",
        ),
        (STOCK, {"latent_shape": IMAGE}, "the runs differ in latent size", "the same latent size"),
        (STOCK, {"step_ms": [100]}, "warm-up is included", "at least 3 steps"),
        (STOCK, {"evaluations": 2}, "the baseline made 3 model evaluations and this run 2", "step caches"),
        (STOCK, {"model_calls": 3, "attention": None}, "the baseline made 6 model calls and this run 3", "step caches"),
        (STOCK, {"attention_calls": 40}, "the baseline made 64 attention calls and this run 40", "step caches"),
        (STOCK, {"attention_values": 3200}, "the runs' attention calls differ in size", "same prompts"),
        (run(150, 60), {}, "most of the gain was made outside attention", "idle card"),
        (
            STOCK,
            {"statistics": step_statistics([150] * 3)},
            "attention got faster, but that time was lost outside it",
            "idle",
        ),
        (STOCK, int8(share=0.1), "INT8 did only 10% of attention's work, too little for this gain", "same prompts"),
    ],
)
def test_a_speedup_that_is_not_int8s_says_so_and_what_to_do(baseline, changes, caveat, remedy):
    report = judged(changes, baseline=baseline)
    assert report.title.endswith("against 150.0 ms. No fair test of INT8")
    assert json.loads(report.json())["caveats"] == [caveat] and caveat in report.verdict.cause
    assert remedy in report.verdict.advice and report.panel()["doubtful"] and not report.verdict.credited


def test_a_gain_that_is_partly_outside_attention_gives_int8s_own_figure():
    report = judged(attention_ms=70)
    assert report.title.startswith("1.50x") and report.verdict.cause.startswith("INT8 for 1.25x, and the rest")


@pytest.mark.parametrize(("mode", "advice"), [("off", 'attention to "share"'), ("share", "compile node")])
def test_a_gain_is_not_credited_where_attention_was_not_timed(mode, advice):
    verdict = judged(baseline=STOCK | {"attention": None, "attention_calls": 0, "attention_mode": mode}).verdict
    assert verdict.cause.startswith("Not known") and advice in verdict.advice and not verdict.credited


def test_a_share_is_not_trusted_where_calls_passed_the_timer_by():
    few = {"attention_calls": 4}
    verdict = judged(few, baseline=run(150, 12, **few), attention_ms=10).verdict
    assert verdict.cause.startswith("Not known") and not verdict.credited


@pytest.mark.parametrize(
    ("changes", "seen", "advice"),
    [
        (int8(), Visibility.FAINT, 'try sparsity "balanced" for more speed.'),
        (int8(tokens=4096), Visibility.FAINT, "Keep these settings."),
        (int8("accurate"), Visibility.INVISIBLE, 'try precision "fast" for more speed.'),
        (int8(sparsity="balanced"), Visibility.FAINT, 'try sparsity "aggressive" for more speed.'),
        (int8(sparsity="aggressive"), Visibility.FAINT, "Keep these settings."),
        (int8(sparsity="aggressive"), Visibility.PLAIN, 'set sparsity to "balanced".'),
        (int8(sparsity="balanced"), Visibility.DETAILS, 'set sparsity to "off".'),
        (int8(sparsity="custom"), Visibility.DETAILS, "lower sparse_tolerance."),
        (int8(), Visibility.DETAILS, 'set precision to "accurate".'),
        (int8("accurate"), Visibility.PLAIN, "raise start_percent by 0.2."),
        (int8(), None, "keep these settings if you like this one as well."),
        (int8(), Visibility.LATENTS, "keep these settings if you like this one as well."),
    ],
)
def test_the_advice_follows_the_settings_and_what_can_be_seen(changes, seen, advice):
    assert judged(changes, seen).verdict.advice.endswith(advice)


def test_sparsity_is_not_advised_for_an_image():
    image = {"latent_shape": IMAGE}
    assert judged(image, baseline=STOCK | image).verdict.advice == "Keep these settings."


@pytest.mark.parametrize(
    ("ms", "stock_attention", "changes", "title", "advice"),
    [
        (148, 12, int8(), "No faster", "only 8% of a step"),
        (150, 100, int8(share=0.1), "No faster", "only 10% of attention's work"),
        (150, 100, int8() | {"routing": int8()["routing"] | {"share_is_known": False}}, "No faster", "INT8's reach"),
        (180, 100, int8("accurate"), "1.20x as slow", 'precision "fast"'),
        (180, 100, int8(tokens=999), "1.20x as slow", "Bypass INT8 Attention"),
    ],
)
def test_a_run_that_gained_nothing_says_why(ms, stock_attention, changes, title, advice):
    report = judged(changes, baseline=run(150, stock_attention, sampler_node="a"), ms=ms, attention_ms=ms - 50)
    assert report.title.startswith(f"{title}: ") and advice in report.verdict.advice and report.panel()["doubtful"]


def test_sparsity_that_did_nothing_is_not_hidden_by_a_gain():
    report = judged(int8(sparsity="balanced", sparse=False, tokens=4096))
    assert "no call ran sparse" in report.verdict.cause and report.panel()["doubtful"]
    assert report.verdict.credited and "sparsity" not in report.verdict.advice
    assert "INT8 fast (too short for sparsity)" in report.text()


def test_sparsity_that_skipped_next_to_nothing_is_not_hidden_either():
    sparse = int8(sparsity="balanced")
    assert not judged(sparse).panel()["doubtful"]
    sparse["routing"]["density"] = 0.97
    assert "had to compute 97% of the tiles" in judged(sparse).verdict.cause and judged(sparse).panel()["doubtful"]


def test_pictures_of_two_seeds_say_nothing_of_int8():
    verdict = judged({"seed": 2}, Visibility.PLAIN).verdict
    assert verdict.credited and "not INT8's doing alone" in verdict.picture and "one seed" in verdict.advice


def test_steps_of_unlike_speed_are_judged_by_their_mean():
    report = judged(int8(sparsity="balanced") | {"step_ms": [150, 150, 50, 50, 50]}, attention_ms=25)
    assert report.title == "2.00x as fast: 75.0 ms a step, against 150.0 ms (3.00x as fast at the median step)"
    assert "INT8 sparse fast" in report.text()
    title = judged({"step_ms": [500, 500, 50, 50]}).title
    assert title.startswith("1.33x as slow") and "(3.00x as fast at the median step)" in title


def test_a_run_is_no_baseline_for_itself():
    assert Report(STOCK, STOCK, wants_baseline=True).caveats == ["the baseline is this very run"]
