"""The report and the profile are of the runs that made the latent, whatever ComfyUI took from its cache."""

import json

import pytest


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def stage(latent, steps, start, end=99, model="timer", cfg=1.0):
    noise = "disable" if start else "enable"
    return node(
        "KSamplerAdvanced", model=[model, 0], positive=["text", 0], negative=["text", 0], latent_image=latent,
        noise_seed=0, steps=steps, cfg=cfg, sampler_name="euler", scheduler="simple", add_noise=noise,
        start_at_step=start, end_at_step=end, return_with_leftover_noise=noise,
    )  # fmt: skip


def first(steps=2, **changes):
    return stage(["text", 1], steps, 0, steps // 2, **changes)


def second(latent="first", **changes):
    return stage([latent, 0], 2, 1, **changes)


@pytest.fixture
def run(comfy, monkeypatch):
    """Runs two stages, with changes. Gives the number of levels in the profile, and the timed run."""
    from host.executor import Executor

    executor = Executor(comfy, monkeypatch, "RAM_PRESSURE")
    monkeypatch.setattr(comfy.module("nodes.calibration.calibrator"), "SCALES", (1.0,))  # for speed

    def run(last="second", **changes):
        graph = {
            "model": node("StandInModel", family="wan_t2v"),
            "text": node("StandInPrompt", family="wan_t2v"),
            "watch": node("Int8CalibrateModel", model=["model", 0], min_tokens=17, engine="reference"),
            "timer": node("Int8StepTimer", model=["watch", 0]),
            "first": first(),
            "second": second(),
            "result": node("Int8CalibrationResult", latent=[last, 0], calibration=["watch", 1], error_budget=0.03),
            "report": node("Int8TimingReport", latent=[last, 0], timing=["timer", 1]),
        }
        outputs = executor.run(graph | changes, ["result", "report"])[1]
        (profile,), (report,) = outputs["result"]["int8_calibration"], outputs["report"]["int8_report"]
        run.warning = profile.get("warning")
        return len(profile.get("sigmas", ())), next(iter(json.loads(report["json"])["runs"]), None)

    return run


@pytest.mark.parametrize("between", [{}, {"second": second("scaled")}], ids=["unchanged", "changed"])
def test_a_cached_first_stage_is_not_its_samplers_latest(run, between):
    between = between | {"scaled": node("LatentFlip", samples=["first", 0], flip_method="x-axis: vertically")}
    assert run(**between)[0] == 2
    assert run(**between, first=first(steps=4))[0] == 3
    between["second"] = second("scaled" if "second" in between else "first", cfg=2.0)
    assert run(**between)[0] == 2
    timed = run("scaled", **between)[1]
    assert (len(timed["step_ms"]), timed["matched_by"], timed["replayed"]) == (1, "sampler", True)


def test_a_cached_stage_is_kept_through_new_ids_and_many_later_runs(run, comfy, monkeypatch):
    monkeypatch.setattr(comfy.module("nodes.calibration.watching").RUNS, "_limit", 3)
    assert [run(second=second(cfg=cfg))[0] for cfg in (1.0, 2.0, 3.0, 4.0)] == [2] * 4
    assert run(renumbered=first(), first=first(steps=4), second=second("renumbered", cfg=5.0))[0] == 2


def test_the_way_that_a_switch_did_not_take_does_not_count(run):
    def switched(on, last="second"):
        switch = node("Switch", switch=on, on_false=["first", 0], on_true=["other", 0])
        return run(last, other=first(steps=4), switch=switch, second=second("switch"))

    assert [switched(on)[0] for on in (True, False)] == [3, 2]
    assert [len(switched(on, "switch")[1]["step_ms"]) for on in (True, False)] == [2, 1]


def test_a_sampler_that_did_nothing_or_was_not_watched_has_no_run(run):
    assert run("first")[0] == 1
    assert run("first", first=stage(["text", 1], 2, 2)) == (0, None)
    assert run("first", first=first(model="model")) == (0, None)
    assert run(first=first(model="model"))[0] == 1


def test_a_profile_says_when_a_stage_could_not_be_measured(run):
    int8 = node("Int8Attention", model=["timer", 0], precision="fast", min_tokens=0, engine="auto")
    assert run(int8=int8, second=second(model="int8"))[0] == 1
    assert "lacks a sampler: an INT8 Attention node after" in run.warning


def test_a_long_chain_of_nodes_is_followed_to_its_start(comfy):
    from comfy_execution.graph import DynamicPrompt

    chain = {str(n): node("LatentFlip", samples=[str(n - 1), 0] if n else None) for n in range(600)}
    assert len(set(comfy.module("nodes.provenance")._recipes(DynamicPrompt(chain), "599").values())) == 600
