"""The max_error guard in real sampler runs, with faults put into the kernel's results."""

import contextlib
import math
import sys
import types

import pytest
import torch
from host.patches import distance, patch, routes, sample, spy, stock

REDONE = "step redone after a layer went over max_error"


@pytest.fixture(params=[False, True], ids=["waiting", "mending"])
def mending(comfy, monkeypatch, request):
    """Whether the last two blocks mend their own results, as they do on a GPU if their calls are plain."""
    if not (request.param and torch.cuda.is_available()):
        probe = comfy.module("nodes.routing.probe")
        monkeypatch.setattr(probe, "is_plain", lambda call: request.param)
        monkeypatch.setattr(probe, "unquantized_if", lambda needed, call: probe.unquantized(call))
    return request.param


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def guarded(comfy, monkeypatch, request, mending):
    """Samples with `spoil` applied to the results of either engine."""

    def run(work, spoil=None, sampling=None, **widgets):
        spy(comfy, monkeypatch, spoil, "attention" if request.param == "auto" else "reference_attention")
        return sample(comfy, work, sampling, engine=request.param, min_tokens=1, **widgets)

    return run


def moves(summary):
    return [(move["block"], move["to"], move["step"]) for move in summary["demoted"]]


def test_healthy_layers_pass_and_the_image_is_unchanged(guarded, flux):
    latent, summary = guarded(flux)
    assert (summary["probes"], summary["repeats"], routes(summary)) == (8, 0, {"fast": 16})
    assert 0.001 < summary["worst_error"] < 0.05
    unguarded, summary = guarded(flux, max_error=0)
    assert torch.equal(latent, unguarded) and summary["probes"] == 0


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_a_threshold_that_nothing_meets_gives_the_stock_image(guarded, mending, name, sampler, request):
    work, sampling = request.getfixturevalue(name), {"sampler": sampler, "cfg": 2.0}
    latent, summary = guarded(work, sampling=sampling, max_error=1e-6)
    if mending and name == "wan":  # its only two blocks both mend
        assert distance(latent, stock(work, **sampling)) < (1e-5 if work.model.load_device.type == "cpu" else 0.02)
        # In bf16 the model's own rounding hides an INT8 result, so this shows that none of one is left.
        spoiled = guarded(work, lambda result, *_: result.mul_(1.05), sampling, max_error=1e-6)[0]
        assert torch.equal(latent, spoiled)
        assert routes(summary).keys() == {"over max_error"} and summary["repeats"] == 0
    else:
        assert torch.equal(latent, stock(work, **sampling))
        assert routes(summary).keys() == {REDONE, "over max_error"} and summary["repeats"] == 2


def test_one_bad_head_moves_one_layer_to_accurate(guarded, flux):
    def spoil(result, number, keywords):
        if number % 4 == 1 and keywords["precision"] == "fast":
            result[:, 1] *= 1.12  # under the threshold when averaged over both heads

    latent, summary = guarded(flux, spoil)
    assert moves(summary) == [(1, "accurate", 1)] and summary["demoted"][0]["error"] == pytest.approx(0.12, abs=0.01)
    assert routes(summary) == {REDONE: 4, "fast": 9, "accurate": 3}
    assert summary["notes"] == ["Over max_error and moved to accurate: block 1."]
    assert distance(latent, stock(flux)) < 0.02


def test_nan_is_blamed_on_the_layer_that_made_it(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number in (1, 5) and result.fill_(math.nan))
    assert moves(summary) == [(1, "accurate", 1), (1, "stock", 2)] and summary["demoted"][0]["error"] is None
    assert summary["notes"] == ["Over max_error and moved to stock: block 1."]
    assert distance(latent, stock(flux)) < 0.02


def test_infinity_in_a_row_that_is_not_sampled_is_caught(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number == 1 and result[0, 0, 0].fill_(math.inf))
    assert summary["repeats"] == 1 and distance(latent, stock(flux)) < 0.02


@pytest.mark.parametrize("factor", [50, math.nan])
def test_a_bad_last_layer_never_reaches_the_image(guarded, flux, mending, factor):
    # The last block runs in INT8 in the first two steps only.
    latent, summary = guarded(flux, lambda result, number, _: number in (3, 7) and result.mul_(factor))
    assert moves(summary) == [(3, "accurate", 1), (3, "stock", 2)] and summary["repeats"] == (0 if mending else 2)
    assert routes(summary)["over max_error"] == (4 if mending else 2) and distance(latent, stock(flux)) < 0.02


def test_a_trip_in_the_last_call_of_a_run_is_reported(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number == 3 and result.mul_(50), {"steps": 1})
    assert moves(summary) == [(3, "accurate", 1)] and distance(latent, stock(flux, steps=1)) < 0.02


def test_a_last_layer_that_was_fed_nan_is_probed_again(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number in (0, 7) and result.fill_(math.nan))
    assert moves(summary) == [(0, "accurate", 1), (3, "accurate", 2)] and distance(latent, stock(flux)) < 0.02


@pytest.mark.parametrize("guess", [0, 2, 9])
@pytest.mark.parametrize("block", range(4))
def test_every_block_is_guarded_when_the_structure_misleads(comfy, guarded, flux, monkeypatch, guess, block):
    monkeypatch.setattr(comfy.module("nodes.routing.router"), "top_level_blocks", lambda network: guess)
    latent, summary = guarded(flux, lambda result, number, _: number == block and result.mul_(50), {"steps": 1})
    assert moves(summary) == [(block, "accurate", 1)] and distance(latent, stock(flux, steps=1)) < 0.02


def test_a_layer_that_goes_bad_at_low_noise_is_caught(guarded, flux):
    summary = guarded(flux, lambda result, number, _: number == 8 and result.mul_(2))[1]
    assert moves(summary) == [(0, "accurate", 3)]


def test_nan_between_probes_never_reaches_the_image(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number in (4, 20) and result.fill_(math.nan))
    assert distance(latent, stock(flux)) < 0.02
    assert "sampled again" in summary["notes"][0] and moves(summary) == [(0, "accurate", 2)]


def watched(work):
    """A clone of the model, and the noise level of each of its calls so far."""
    model, sigmas = work.model.clone(), []

    def note(executor, x, sigma, *args, **kwargs):
        sigmas.append(float(sigma[0]))
        return executor(x, sigma, *args, **kwargs)

    model.add_wrapper_with_key("apply_model", "test", note)
    return model, sigmas


@pytest.mark.parametrize("sampler", ["dpm_2", "dpmpp_2s_ancestral"])
def test_the_second_pass_probes_every_call_of_a_step(guarded, flux, sampler):
    (model, sigmas), sampling = watched(flux), {"sampler": sampler, "steps": 6}
    expected, bad = stock(flux, model=model, **sampling), sigmas[2]

    def spoil(result, _, keywords):
        if sigmas[-1] == bad and keywords["precision"] == "fast":
            result.fill_(math.nan)

    latent, summary = guarded(flux, spoil, sampling, model=model)
    assert "sampled again" in summary["notes"][0] and distance(latent, expected) < 0.05


@pytest.mark.parametrize("node", ["EasyCacheNode", "LazyCacheNode"])
def test_the_second_pass_starts_with_an_empty_step_cache(guarded, flux, node):
    from comfy_extras import nodes_easycache

    model = getattr(nodes_easycache, node).execute(flux.model, 0.2, 0.15, 0.95, False)[0]
    expected = guarded(flux, sampling={"steps": 8}, model=model)[0]
    latent, summary = guarded(flux, lambda result, n, _: n == 4 and result.fill_(math.nan), {"steps": 8}, model=model)
    assert "sampled again" in summary["notes"][0] and torch.equal(latent, expected)


@pytest.mark.parametrize("wrapped", [True, False], ids=["hidden by a later patch", "no second pass"])
def test_an_overflow_after_the_last_probe_is_caught(comfy, guarded, flux, monkeypatch, wrapped):
    model = flux.model.clone()
    model.set_model_sampler_post_cfg_function(lambda step: step["denoised"].nan_to_num())
    overflow = torch.nn.LayerNorm(256, elementwise_affine=False, eps=1e-6)
    overflow.register_forward_hook(lambda _, inputs, output: output.masked_fill(inputs[0].abs() > 1e6, math.nan))
    model.add_object_patch("diffusion_model.final_layer.norm_final", overflow)
    if not wrapped:
        router = comfy.module("nodes.routing.router").Router
        monkeypatch.setattr(router, "_guarded_sample", lambda _, executor, *args, **kwargs: executor(*args, **kwargs))

    def spoil(result, number, keywords):
        if number % 4 == 3 and keywords["precision"] == "fast":
            result[0, 0, 16] = 1e12  # a row that is not sampled

    assert distance(guarded(flux, spoil, {"steps": 1}, model=model)[0], stock(flux, steps=1)) < 0.02


def test_a_layer_that_runs_twice_in_a_call_is_judged_on_both(guarded, flux):
    def by_halves(executor, x, *args, **kwargs):
        return torch.cat([executor(half, *args, **kwargs) for half in x.chunk(2, -1)], -1)

    model = flux.model.clone()
    model.add_wrapper_with_key("diffusion_model", "test", by_halves)
    summary = guarded(flux, lambda result, number, _: number == 3 and result.mul_(50), model=model)[1]
    assert moves(summary) == [(3, "accurate", 1)]


@pytest.mark.parametrize(("guess", "early"), [(4, [2, 10]), (9, [4, 10])])
def test_readings_leave_before_the_last_two_blocks(comfy, flux, monkeypatch, mending, guess, early):
    probes, calls, sent_after = comfy.module("nodes.routing.probe").Probes, spy(comfy, monkeypatch), []
    send = probes.send
    monkeypatch.setattr(probes, "send", lambda *args: sent_after.append(len(calls)) or send(*args))
    if guess != 4:
        monkeypatch.setattr(comfy.module("nodes.routing.router"), "top_level_blocks", lambda network: guess)
    model = patch(comfy, flux.model)
    for _ in range(2):  # mending and redoing differ in the last bits, so an earlier run must not decide between them
        stock(flux, model=model)
        assert sent_after == (early if mending else [4, 12])
        calls.clear()
        sent_after.clear()


@pytest.mark.parametrize("norm", ["double_blocks.0.img_norm2", "final_layer.norm_final"])
def test_a_model_that_gives_nan_by_itself_is_not_sampled_in_full_twice(guarded, flux, mending, norm):
    model, sigmas = watched(flux)
    model.add_object_patch(f"diffusion_model.{norm}", torch.nn.Threshold(1e9, math.nan))
    summary = guarded(flux, model=model)[1]
    second_pass = mending and "final" in norm  # no probe comes after it
    assert summary["notes"][second_pass:] == ["The model's output is not finite with stock attention either."]
    assert (len(sigmas), summary["repeats"], summary["demoted"]) == (4 + second_pass, 1 + second_pass, [])


def test_a_trip_is_forgotten_by_the_next_run(comfy, flux, monkeypatch):
    model = patch(comfy, flux.model)
    expected = stock(flux, model=model)
    spy(comfy, monkeypatch, lambda result, number, _: number == 0 and result.mul_(2))
    assert not torch.equal(stock(flux, model=model), expected)
    assert torch.equal(stock(flux, model=model), expected)


def test_each_branch_of_a_split_cfg_is_probed(comfy, flux):
    from dataclasses import replace

    from host.models import conditioning

    work = replace(flux, negative=conditioning(7, 4096, seed=3))
    latent, summary = sample(comfy, work, {"cfg": 2.0}, max_error=1e-6)
    assert torch.equal(latent, stock(work, cfg=2.0)) and summary["repeats"] == 4


def test_a_redone_step_still_gets_its_controlnet(comfy, sd15):
    def add_control(apply_model, call):
        control = {"middle": [torch.ones(1, 320, 8, 8).to(call["input"].device)], "output": []}
        return apply_model(call["input"], call["timestep"], **{**call["c"], "control": control})

    model = sd15.model.clone()
    model.set_model_unet_function_wrapper(add_control)
    expected = stock(sd15, model=model, steps=1)
    assert not torch.equal(expected, stock(sd15, steps=1))
    assert torch.equal(sample(comfy, sd15, {"steps": 1}, model=model, max_error=1e-6)[0], expected)


def test_easycache_does_not_replay_a_rejected_step(comfy, flux, monkeypatch):
    from comfy_extras.nodes_easycache import EasyCacheNode

    def spoil(result, number, keywords):
        if number >= 8 and keywords["precision"] == "fast":
            result.mul_(50)

    cached = EasyCacheNode.execute(flux.model, 1e-6, 0.0, 1.0, False)[0]
    spy(comfy, monkeypatch, spoil)
    latent, summary = sample(comfy, flux, model=cached)
    assert routes(summary)[REDONE] == 4 and distance(latent, stock(flux)) < 0.02


def test_probes_are_kept_out_of_the_hosts_allocation_replay(comfy, flux, monkeypatch):
    pauses = []
    host = sys.modules.get("comfy.model_prefetch", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", host)
    monkeypatch.setattr(host, "pause_malloc_graph", lambda: contextlib.nullcontext(pauses.append(1)), raising=False)
    assert sample(comfy, flux)[1]["probes"] == len(pauses) == 8
