"""Calibration around any sampler, and what a profile says when it is used elsewhere."""

import json
from dataclasses import replace

import pytest
import torch
from host import models
from host.patches import patch, sample, spy, stock


def watch(comfy, model, **widgets):
    return comfy.run("Int8CalibrateModel", model=model, **{"engine": "reference", **widgets})


def result(comfy, latent, calibration):
    return comfy.execute("Int8CalibrationResult", latent=latent, calibration=calibration)


def with_lora(model, seed=0, strength=1.0):
    generator, patched = torch.Generator().manual_seed(seed), model.clone()
    weights = model.model.state_dict()
    keys = [key for key in weights if key.startswith("diffusion_model.") and key.endswith("weight")]
    patched.add_patches({key: (0.01 * torch.randn(weights[key].shape, generator=generator),) for key in keys}, strength)
    return patched


@pytest.fixture(scope="module")
def low_noise_profile(comfy, flux):
    watched, calibration = watch(comfy, flux.model)
    return result(comfy, flux.sample(watched, steps=4, start_step=2), calibration).args[0]


def test_it_measures_a_stock_run_as_the_built_in_sampler_does(comfy, flux):
    watched, calibration = watch(comfy, patch(comfy, flux.model))
    latent = flux.sample(watched, steps=2)
    assert torch.equal(latent["samples"], stock(flux, steps=2)) and len(comfy.last_event("watch")["sigmas"]) == 2
    profile, _, passed = result(comfy, latent, calibration).args
    links = {"model": flux.model, "positive": flux.positive, "negative": flux.negative, "latent_image": flux.latent}
    assert passed is latent and profile == comfy.run("Int8Calibrate", **links, steps=2, engine="reference")[0]
    assert all(
        0 < gain < error for level in profile.levels for gain, error in zip(level.gains, level.errors, strict=True)
    )


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda comfy, model: watch(comfy, model, min_tokens=9999), "shorter than min_tokens"),
        (lambda comfy, model: (patch(comfy, (both := watch(comfy, model))[0]), both[1]), "INT8 Attention node after"),
        (lambda comfy, model: (model, None), "No watched sampler made this latent"),
    ],
)
def test_with_nothing_measured_the_latent_still_passes(comfy, flux, model, problem):
    patched, calibration = model(comfy, flux.model)
    latent = flux.sample(patched, steps=1, seed=77)
    output = result(comfy, latent, calibration)
    assert (
        output.args[0] is None and output.args[2] is latent and problem in output.ui["int8_calibration"][0]["problem"]
    )


def test_without_room_to_measure_a_call_the_latent_passes_and_no_profile_is_made(comfy, flux, monkeypatch):
    errors = [torch.OutOfMemoryError("the card is full")]

    def full_once(*_):
        if errors:
            raise errors.pop()

    spy(comfy, monkeypatch, full_once)
    watched, calibration = watch(comfy, flux.model)
    output = result(comfy, flux.sample(watched, steps=2), calibration)
    assert output.args[0] is None and torch.equal(output.args[2]["samples"], stock(flux, steps=2))
    assert "Memory ran out" in output.ui["int8_calibration"][0]["problem"]


def test_two_stages_on_custom_sigmas_with_one_of_them_cached(server):
    def node(class_type, **inputs):
        return {"class_type": class_type, "inputs": inputs}

    def stage(name, sigmas, latent):
        links = {"noise": ["noise", 0], "guider": ["guider", 0], "sampler": ["euler", 0], "latent_image": latent}
        sampler = node("SamplerCustomAdvanced", sigmas=[f"{name}_sigmas", 0], **links)
        return {f"{name}_sigmas": node("ManualSigmas", sigmas=sigmas), name: sampler}

    def measured(graph):
        (panel,) = server.run(graph)[1]["result"]["int8_calibration"]
        return [level["sigma"] for level in json.loads(panel["profile"])["levels"]]

    graph = {
        "model": node("StandInModel", family="ltx2"),
        "text": node("StandInPrompt", family="ltx2"),
        "watch": node("Int8CalibrateModel", model=["model", 0], min_tokens=1, engine="reference"),
        "guider": node("BasicGuider", model=["watch", 0], conditioning=["text", 0]),
        "noise": node("RandomNoise", noise_seed=0),
        "euler": node("KSamplerSelect", sampler_name="euler"),
        **stage("first", "1.0, 0.9", ["text", 1]),
        **stage("second", "0.7, 0", ["first", 0]),
        "result": node("Int8CalibrationResult", latent=["second", 0], calibration=["watch", 1], error_budget=0.03),
    }
    assert measured(graph) == [1.0, 0.7]
    assert measured(graph | stage("second", "0.4, 0", ["first", 0])) == [1.0, 0.4]
    graph["result"]["inputs"]["latent"] = ["first", 0]
    assert measured(graph) == [1.0]


def notes(comfy, work, profile, model=None, **sampling):
    work = replace(work, model=model or work.model)
    summary = sample(comfy, work, {"steps": 4, **sampling}, schedule=profile, timestep_scales=True)[1]
    return " ".join(note for note in summary["notes"] if "changed nothing" not in note)  # these layers need no help


def test_a_profile_says_when_a_run_is_outside_its_noise_levels(comfy, flux, low_noise_profile):
    from comfy_execution.utils import CurrentNodeContext

    assert notes(comfy, flux, low_noise_profile, start_step=2) == ""
    with CurrentNodeContext("a prompt", "12", 0):
        assert "2 of the 4 steps of sampler #12 took the nearest" in notes(comfy, flux, low_noise_profile)


def test_a_profile_says_when_the_weights_are_others(comfy, flux, low_noise_profile):
    tuned = models.tiny("flux")
    for weight in tuned.model.model.diffusion_model.parameters():
        weight.data *= 1.02
    assert "other weights" in notes(comfy, tuned, low_noise_profile, start_step=2)
    assert notes(comfy, tuned, replace(low_noise_profile, weights=()), start_step=2) == ""  # as in version 1
    advised = {"schedule": low_noise_profile, "timestep_scales": True, "profile_scales": False}
    assert "other weights" not in str(sample(comfy, tuned, {"steps": 4, "start_step": 2}, **advised)[1]["notes"])


def test_the_fingerprint_follows_loras_and_not_what_is_loaded(comfy):
    fingerprint, work = comfy.module("nodes.schedules.weights").fingerprint, models.tiny("flux")
    variants = [work.model, with_lora(work.model), with_lora(work.model, seed=1), with_lora(work.model, strength=0.5)]
    before = list(map(fingerprint, variants))
    work.sample(variants[1], steps=1)
    assert work.model.backup and list(map(fingerprint, variants)) == before and len(set(before)) == 4


def test_a_profiles_precisions_without_its_scales(comfy, flux, low_noise_profile, monkeypatch):
    level = replace(low_noise_profile.levels[0], scales=(0.9,) * 4, precisions=("accurate",) * 4)
    calls = spy(comfy, monkeypatch)
    profile = replace(low_noise_profile, levels=(level,))
    sample(comfy, flux, {"steps": 1}, schedule=profile, timestep_scales=True, profile_scales=False)
    assert {(call["precision"], call.get("k_range") or 1) for call in calls} == {("accurate", 1)}
