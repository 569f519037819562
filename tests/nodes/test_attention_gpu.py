"""The node on the kernel, in real ComfyUI."""

import warnings

import pytest
import torch
from host import models
from host.patches import distance, patch, routes, sample, stock

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", models.CONFIGS)
@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_tiny_models_sample_on_the_kernel(comfy, name, precision, request):
    work = request.getfixturevalue(name)
    latent, summary = sample(comfy, work, {"cfg": 2.0}, engine="auto", min_tokens=1, precision=precision)
    assert routes(summary).keys() == {precision}, summary["text"]
    head_dim = summary["int8"][0]["shape"][4]
    assert summary["kernels"] == [comfy.module("kernel").kernel_name(work.model.load_device, head_dim=head_dim)]
    assert 0 < distance(latent, stock(work, cfg=2.0)) < 0.08


@pytest.mark.parametrize(("name", "shape"), [("flux", [1, 24, 4608, 4608, 128]), ("wan", [1, 12, 32760, 32760, 128])])
def test_real_width_runs_in_int8_by_default(comfy, name, shape):
    work = models.real_width(name, blocks=2)
    latent, summary = sample(comfy, work, {"steps": 2}, engine="auto")
    assert ("fast", shape, 4) in [(r["precision"], r["shape"], r["calls"]) for r in summary["int8"]], summary["text"]
    assert summary["demoted"] == [] and 0 < summary["error"] < 0.05
    assert 0 < distance(latent, stock(work, steps=2)) < 0.05
    assert torch.equal(sample(comfy, work, {"steps": 2}, engine="auto")[0], latent)


def test_the_guard_waits_once_for_each_probe_and_never_else(comfy, flux):
    def waits(max_error):
        model = patch(comfy, flux.model, engine="auto", min_tokens=1, max_error=max_error)
        flux.sample(model, steps=1)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                flux.sample(model, steps=20)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) and "policy" in warning.filename for warning in caught)

    assert waits(0) == 0 and waits(0.1) == comfy.last_event("summary")["probes"] == 8


def test_a_float32_model_runs_on_the_kernel_under_the_guard(comfy):
    work = models.tiny("wan", dtype=torch.float32)
    latent, summary = sample(comfy, work, engine="auto", min_tokens=1)
    assert routes(summary) == {"fast": 16} and summary["probes"] == 4, summary["text"]
    assert 0 < distance(latent, stock(work)) < 0.03
    assert torch.equal(sample(comfy, work, engine="auto", min_tokens=1, max_error=0)[0], stock(work))
