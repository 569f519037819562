import pytest

from host import models


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_saved_tiny_model_loads_and_samples(comfy, name, request, tmp_path):
    from comfy.sd import load_diffusion_model

    work = request.getfixturevalue(name)
    models.save(name, tmp_path / "tiny.safetensors")
    loaded = load_diffusion_model(str(tmp_path / "tiny.safetensors"))
    assert type(loaded.model.model_config) is type(work.model.model.model_config)
    for model in (work.model, loaded):
        latent = work.sample(model, steps=2)["samples"]
        assert latent.isfinite().all() and latent.std() > 0.1
