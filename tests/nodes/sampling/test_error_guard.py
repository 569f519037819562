"""The max_error guard in real sampler runs, with faults put into the kernel's results."""

import math
from dataclasses import replace

import pytest
import torch
from host import families, models
from host.patches import distance, patch, routes, sample, spy, stock


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def guarded(comfy, monkeypatch, request):
    """Samples with `spoil` applied to the results of either engine."""

    def run(work, spoil=None, sampling=None, **widgets):
        with monkeypatch.context() as faults:
            spy(comfy, faults, spoil, "attention" if request.param == "auto" else "reference_attention")
            return sample(comfy, work, sampling, engine=request.param, min_tokens=1, **widgets)

    return run


def moves(summary):
    return [(move["block"], move["to"], move["step"]) for move in summary["demoted"]]


def watched(model):
    """A clone of the model, and the noise level of each of its calls so far."""
    clone, sigmas = model.clone(), []

    def note(executor, x, sigma, *args, **kwargs):
        sigmas.append(float(sigma[0]))
        return executor(x, sigma, *args, **kwargs)

    clone.add_wrapper_with_key("apply_model", "test", note)
    return clone, sigmas


def test_healthy_layers_pass_and_the_image_is_unchanged(guarded, flux):
    latent, summary = guarded(flux)
    assert (summary["probes"], routes(summary)) == (4, {"fast": 16}) and 0.001 < summary["worst_error"] < 0.06
    unguarded, summary = guarded(flux, max_error=0)
    assert torch.equal(latent, unguarded) and summary["probes"] == 0


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_a_threshold_that_nothing_meets_gives_the_stock_image_in_as_many_calls(guarded, name, sampler, request):
    work, sampling = request.getfixturevalue(name), {"sampler": sampler, "cfg": 2.0}
    model, sigmas = watched(work.model)
    expected, calls = stock(work, model=model, **sampling), len(sigmas)
    latent, summary = guarded(work, sampling=sampling, model=model, max_error=1e-6)
    assert torch.equal(latent, expected) and routes(summary).keys() == {"over max_error"} and len(sigmas) == 2 * calls


def test_one_bad_head_moves_one_layer_to_accurate(guarded, flux):
    latent, summary = guarded(flux, lambda result, number, _: number == 1 and result[:, 1].mul_(1.12))
    assert moves(summary) == [(1, "accurate", 1)] and summary["demoted"][0]["error"] == pytest.approx(0.12, abs=0.015)
    assert routes(summary) == {"fast": 12, "accurate": 4}
    assert summary["notes"] == ['The guard found too much error in block 1, and switched to "accurate" there.']
    assert distance(latent, stock(flux)) < 0.02


@pytest.mark.parametrize("block", range(4))
@pytest.mark.parametrize("factor", [50, math.nan])
def test_no_rejected_value_reaches_the_model(guarded, flux, block, factor):
    latent, summary = guarded(flux, lambda result, number, _: number - block in (0, 1) and result.mul_(factor))
    assert moves(summary) == [(block, "accurate", 1), (block, "stock", 1)]
    assert summary["notes"] == [
        f"The guard found too much error in block {block}, and switched to PyTorch's attention there."
    ]
    assert torch.equal(latent, guarded(flux, exact_blocks=str(block))[0])


def test_a_layer_stays_moved_while_its_cache_of_keys_grows(comfy, monkeypatch):
    from comfy import sample as sampling
    from comfy import samplers

    work, calls = (
        families.workload("wan_causal"),
        spy(comfy, monkeypatch, lambda out, n, how: how["precision"] == "fast" and out.mul_(1.3)),
    )
    latent, sigmas = work.latent["samples"], torch.tensor([1.0, 0.6, 0.0])
    with torch.inference_mode():
        run = (1.0, samplers.ksampler("ar_video"), sigmas, work.positive, work.negative, latent)
        sampling.sample_custom(patch(comfy, work.model), sampling.prepare_noise(latent, 0), *run, seed=0)
    lengths = {row["shape"][3] for row in comfy.last_event("summary")["int8"]}
    assert len(lengths) == 4 and sum(call["precision"] == "fast" for call in calls) == 8


def test_a_cache_of_keys_never_keeps_a_rejected_result(comfy, guarded):
    from comfy_extras import nodes_flux

    if not hasattr(nodes_flux, "FluxKVCache"):
        pytest.skip("this ComfyUI has no Flux KV Cache")
    work = models.tiny("flux", vec_in_dim=None, guidance_embed=False, global_modulation=True)
    work.positive[0][1]["reference_latents"] = [torch.randn(1, 16, 16, 16, generator=torch.Generator().manual_seed(0))]
    cached = nodes_flux.FluxKVCache.execute(work.model)[0]
    latent = guarded(work, lambda result, number, _: number == 0 and result.fill_(math.nan), model=cached)[0]
    assert distance(latent, stock(work, model=cached)) < 0.02


@pytest.mark.parametrize("siblings", ["context windows", "regions", "split CFG"])
def test_every_model_call_of_a_probed_step_is_measured(comfy, guarded, siblings):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    work = models.workload("wan", ((1, 16, 9, 8, 8), 16, 64), text_dim=64)
    model, sampling = work.model, {"steps": 2}
    if siblings == "context windows":
        model = ContextWindowsManualNode.execute(model, 5, 1, "standard_static", 1, False, "pyramid", 2, False)[0]
    elif siblings == "regions":
        work = replace(work, positive=work.positive + models.conditioning(7, 64, seed=3))
    else:
        work, sampling = replace(work, negative=models.conditioning(7, 64, seed=3)), {"steps": 2, "cfg": 2.0}
    model, sigmas = watched(model)

    def spoil(result, *_):
        if sigmas[-1] in sigmas[:-1]:
            result.mul_(-5)

    latent = guarded(work, spoil, sampling, model=model)[0]
    assert len(sigmas) == 4
    sigmas.clear()
    unguarded = guarded(work, spoil, sampling, model=model, max_error=0)[0]
    expected = stock(work, model=model, **sampling)
    assert 5 * distance(latent, expected) < distance(unguarded, expected)


@pytest.mark.parametrize("sampler", ["euler", "heun", "dpm_fast", "dpm_adaptive", "uni_pc"])
def test_every_sampler_gets_its_later_probes(guarded, flux, sampler):
    model, sigmas = watched(flux.model)
    sampling = {"sampler": sampler, "steps": 8}
    summary = guarded(flux, lambda result, *_: len(sigmas) > 4 and result.mul_(1.3), sampling, model=model)[1]
    assert [block for block, to, _ in moves(summary) if to == "stock"] == [0, 1, 2, 3]


def test_an_error_in_the_middle_of_every_frame_is_caught(guarded):
    work = models.workload("wan", ((1, 16, 31, 8, 16), 16, 64), dim=128, ffn_dim=128, num_heads=1, text_dim=64)
    spoil = lambda result, *_: result.unflatten(2, (31, 4, 8))[:, :, :, 1:3].mul_(-5)  # noqa: E731
    assert torch.equal(guarded(work, spoil, {"steps": 1})[0], stock(work, steps=1))


def test_nan_between_probes_is_reported_and_nothing_is_sampled_again(guarded, flux):
    model, sigmas = watched(flux.model)
    latent, summary = guarded(flux, lambda result, number, _: number == 4 and result.fill_(math.nan), model=model)
    assert len(sigmas) == 4 and latent.isnan().any() and summary["demoted"] == []
    assert summary["level"] == "warning" and "NaN or infinity. The cause is not known." in summary["notes"][0]


def test_a_latent_that_came_with_nan_is_not_blamed_on_int8(guarded, flux):
    work = replace(flux, latent={"samples": torch.full((1, 16, 16, 16), math.nan)})
    summary = guarded(work, sampling={"denoise": 0.6})[1]
    assert summary["notes"] == ["The sampled latent holds NaN or infinity. No call ran in INT8."]


def test_a_trip_is_forgotten_by_the_next_run(comfy, flux, monkeypatch):
    model = patch(comfy, flux.model)
    expected = stock(flux, model=model)
    spy(comfy, monkeypatch, lambda result, number, _: number == 0 and result.mul_(2))
    assert not torch.equal(stock(flux, model=model), expected)
    assert torch.equal(stock(flux, model=model), expected)
