"""Schedules, calibration and profiles in real sampler runs."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from host import models
from host.patches import distance, patch, routes, sample, spy, stock


def scheduled(comfy, scales):
    return {"timestep_scales": True, "schedule": comfy.run("Int8Schedule", scales=scales)[0]}


def calibrate(comfy, work, **widgets):
    links = {"model": work.model, "positive": work.positive, "negative": work.negative, "latent_image": work.latent}
    return comfy.execute("Int8Calibrate", **{**links, "steps": 3, "engine": "reference", **widgets})


@pytest.fixture(scope="module")
def calibration(comfy, flux):
    return calibrate(comfy, flux)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"steps": 4}, [2, 3, 4, 5]),
        ({"steps": 2}, [2, 4]),
        ({"steps": 8}, [2, 2, 3, 3, 4, 4, 5, 5]),
        ({"steps": 4, "sampler": "heun"}, [2, 3, 3, 4, 4, 5, 5]),
        ({"steps": 2, "denoise": 0.5}, [4, 5]),
        ({"steps": 4, "start_step": 3}, [5]),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_list_is_looked_up_by_noise_level(comfy, monkeypatch, name, sampling, expected, request):
    calls = spy(comfy, monkeypatch)
    sample(comfy, request.getfixturevalue(name), sampling, max_error=0, **scheduled(comfy, "2 3 4 5"))
    assert [call["k_range"] for call in calls[::4]] == expected


@pytest.mark.parametrize("name", models.CONFIGS)
def test_as_many_entries_as_steps_gives_each_step_its_own(comfy, name, request):
    from comfy.samplers import calculate_sigmas

    sampling = request.getfixturevalue(name).model.get_model_object("model_sampling")
    noise = comfy.module("nodes.sampling.noise").NoiseRange(sampling)
    for steps in (1, 3, 7, 20, 30, 50):
        sigmas = calculate_sigmas(sampling, "simple", steps)[:-1].tolist()
        assert [noise.bin(sigma, steps) for sigma in sigmas] == list(range(steps))


def test_a_schedule_acts_only_when_switched_on(comfy, wan):
    plain = sample(comfy, wan)[0]
    assert torch.equal(sample(comfy, wan, **scheduled(comfy, "1"))[0], plain)
    assert not torch.equal(sample(comfy, wan, **scheduled(comfy, "0.9"))[0], plain)
    latent, summary = sample(comfy, wan, **{**scheduled(comfy, "0.9"), "timestep_scales": False})
    assert torch.equal(latent, plain) and "timestep_scales is off" in summary["notes"][0]


def test_the_guard_probes_a_harsh_scale_at_its_first_step(comfy):
    wan = models.tiny("wan", dtype=torch.float32)  # bf16's own rounding would hide much of the gain
    harsh = scheduled(comfy, "1, 0.05, 1, 1")
    latent, summary = sample(comfy, wan, **harsh)
    assert {move["step"] for move in summary["demoted"]} == {2}
    assert 5 * distance(latent, stock(wan)) < distance(sample(comfy, wan, max_error=0, **harsh)[0], stock(wan))


def test_calibration_watches_a_stock_run(comfy, flux):
    first_event = len(comfy.events)
    output = calibrate(comfy, flux, model=patch(comfy, flux.model), node="5")
    _, image, latent = output.args
    assert torch.equal(latent["samples"], stock(flux, steps=3))
    summary, *maps = (event for _, event in comfy.events[first_event:])
    assert summary["status"] == "replaced" and "later calibration node (#5)" in summary["text"]
    assert [(event["node"], len(event["errors"])) for event in maps] == [("5", rows) for rows in (1, 2, 3)]
    (panel,) = output.ui["int8_calibration"]
    assert panel["blocks"] == 4 and panel["sigmas"] == sorted(panel["sigmas"], reverse=True)
    assert all(0.002 < error < 0.03 for row in panel["errors"] for error in row)
    assert image.shape[::3] == (1, 3) and 0 <= image.min() < image.max() <= 1
    json.dumps(panel, allow_nan=False)


def test_calibration_finds_a_planted_scale_and_a_planted_fault(comfy, flux, monkeypatch):
    def spoil(result, number, keywords):
        block = number // 12 % 4  # twelve trials per call
        bad = {1: keywords["k_range"] != 0.95, 2: keywords["precision"] == "fast", 3: True}
        if bad.get(block):
            result[:, 0] *= 1.2

    with monkeypatch.context() as faults:
        spy(comfy, faults, spoil)
        profile = calibrate(comfy, flux, error_budget=0.05).args[0]
    for level in profile.levels:
        assert (level.scales[1], level.precisions) == (0.95, ("fast", "fast", "accurate", "stock"))

    calls = spy(comfy, monkeypatch)
    summary = sample(comfy, flux, schedule=profile, timestep_scales=True)[1]
    assert routes(summary) == {"fast": 8, "accurate": 4, "over the profile's error budget": 4}
    assert [call["k_range"] for call in calls[1::3]] == [0.95] * 4


def test_a_profile_is_looked_up_by_the_nearest_level(comfy, flux, calibration):
    profile = calibration.args[0]
    last = replace(profile.levels[-1], precisions=("accurate",) * 4)
    widgets = {"schedule": replace(profile, levels=(*profile.levels[:-1], last)), "timestep_scales": True}
    assert routes(sample(comfy, flux, {"steps": 3}, **widgets)[1]) == {"fast": 8, "accurate": 4}
    assert routes(sample(comfy, flux, {"steps": 2, "denoise": 0.3}, **widgets)[1]) == {"accurate": 8}
    assert routes(sample(comfy, flux, {"steps": 3}, precision="accurate", **widgets)[1]) == {"accurate": 12}


def test_nothing_to_calibrate_says_why_at_the_first_step(comfy, wan):
    with pytest.raises(ValueError, match="nothing to calibrate: shorter than min_tokens"):
        calibrate(comfy, wan, min_tokens=999)


@pytest.mark.parametrize("part", ["diffusion_model.blocks.1.cross_attn", "diffusion_model.blocks.0"])
def test_a_block_that_is_one_graph_ends_a_calibration_at_its_first_step(comfy, monkeypatch, part):
    work, steps = models.tiny("wan"), []
    monkeypatch.setattr("latent_preview.prepare_callback", lambda *_: lambda step, *_: steps.append(step))
    work.model.add_object_patch(part, torch.compile(work.model.get_model_object(part), backend="eager", fullgraph=True))
    with pytest.raises(ValueError, match=r"nothing to calibrate: .*Turn fullgraph off\.$"):
        calibrate(comfy, work, min_tokens=1)
    assert steps == []


def test_each_level_is_decided_once_and_the_live_map_stays_small(comfy, flux, monkeypatch):
    findings = comfy.module("nodes.calibration.findings")
    monkeypatch.setattr(comfy.module("nodes.calibrate"), "LIVE_LEVELS", 3)
    with mock.patch.object(findings, "decide", wraps=findings.decide) as decide:
        (panel,) = calibrate(comfy, flux, steps=5).ui["int8_calibration"]
    assert (decide.call_count, len(panel["sigmas"]), len(comfy.last_event("calibration")["sigmas"])) == (5 * 4, 5, 3)


def test_a_profile_survives_a_file_and_a_workflow(comfy, calibration):
    profile = calibration.args[0]
    (text,) = comfy.run("Int8SaveProfile", schedule=profile, name="tiny")
    assert (comfy.base / "output" / "int8_profiles" / "tiny_00001.json").read_text() == text
    assert "output/tiny_00001.json" in comfy.classes["Int8LoadProfile"].define_schema().inputs[0].options
    assert comfy.run("Int8LoadProfile", profile="output/tiny_00001.json") == (profile,)
    assert comfy.run("Int8Schedule", scales=text) == (profile,)


def test_with_no_profile_saved_the_list_still_has_a_value_for_our_message(comfy, monkeypatch):
    monkeypatch.setattr(comfy.module("nodes.schedules.store"), "files", lambda roots: {})
    node = comfy.classes["Int8LoadProfile"]
    (only,) = node.define_schema().inputs[0].options
    assert "Put the file in ComfyUI's output/int8_profiles" in node.validate_inputs(profile=only)
    monkeypatch.setattr(comfy.module("nodes.schedules.store"), "files", lambda roots: {"output/new.json": None})
    assert 'refresh the list, and choose one, such as "output/new.json"' in node.validate_inputs(profile=only)


def test_a_saved_profile_is_written_again_if_it_is_deleted_and_only_then(comfy, calibration, monkeypatch):
    from host.executor import Executor

    executor = Executor(comfy, monkeypatch, "CLASSIC")
    graph = {"text": {"class_type": "Int8Schedule", "inputs": {"scales": calibration.args[0].to_json()}}}
    for name in ("twice_a", "twice_b"):
        graph[name] = {"class_type": "Int8SaveProfile", "inputs": {"schedule": ["text", 0], "name": name}}

    def saved():
        executor.run(graph, ["twice_a", "twice_b"])
        return sorted((comfy.base / "output" / "int8_profiles").glob("twice_*"))

    first = saved()
    assert len(first) == 2 and saved() == first
    for _ in range(2):
        first[0].unlink()
        assert saved() == first


def test_a_missing_profile_and_a_bad_name_are_refused_before_the_run(comfy):
    assert "There is no profile" in comfy.classes["Int8LoadProfile"].validate_inputs(profile="output/gone.json")
    assert "cannot be a file name" in comfy.classes["Int8SaveProfile"].validate_inputs(name="a/b")


@pytest.mark.parametrize(
    ("name", "settings"), [("wan", {}), ("flux", {"depth": 1}), ("flux", {"hidden_size": 128, "num_heads": 1})]
)
def test_a_profile_from_another_model_is_refused(comfy, calibration, name, settings):
    with pytest.raises(ValueError, match=r"another model: it was calibrated on Flux \(4 blocks, width 256\)"):
        patch(comfy, models.tiny(name, **settings).model, schedule=calibration.args[0], timestep_scales=True)


@pytest.mark.gpu
def test_calibration_on_the_kernel_agrees_with_the_reference(comfy, flux, calibration):
    profile = calibrate(comfy, flux, engine="auto", min_tokens=1).args[0]
    for level, expected in zip(profile.levels, calibration.args[0].levels, strict=True):
        assert level.errors == pytest.approx(expected.errors, abs=0.005)
    summary = sample(comfy, flux, engine="auto", min_tokens=1, schedule=profile, timestep_scales=True)[1]
    assert summary["int8_calls"] == 16
