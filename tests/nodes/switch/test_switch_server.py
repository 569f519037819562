"""The switch through a real server, for prompts from the API."""

import itertools
import json

import pytest
import torch
from host.switch import switched
from PIL import Image
from safetensors.torch import load_file

SEEDS = itertools.count(5000)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


@pytest.fixture
def prompt():
    links = {"model": ["load", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    sampling = {"seed": next(SEEDS), "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    return {
        "load": node("UNETLoader", unet_name="tiny_flux.safetensors", weight_dtype="default"),
        "text": node("RandomConditioning", tokens=16, width=4096, seed=0),
        "empty": node("EmptySD3LatentImage", width=128, height=128, batch_size=1),
        "sample": node("KSampler", **links, **sampling, denoise=1.0),
        "save": node("SaveLatent", samples=["sample", 0], filename_prefix="switch"),
    }


def run(server, prompt):
    """The saved latent, and what the pack logged."""
    start = server.log.stat().st_size
    (saved,) = server.run(prompt)[1]["save"]["latents"]
    latent = load_file(server.base / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"]
    lines = server.log.read_bytes()[start:].decode(errors="replace").splitlines()
    return latent, "\n".join(line for line in lines if "INT8 Attention:" in line)


def test_each_setting_gives_the_picture_of_the_node_with_that_setting_and_off_gives_stock(server, prompt):
    stock, said = run(server, prompt)
    assert said == ""
    latents = {}
    for precision in ("fast", "accurate"):
        with switched(server, Precision=precision):
            latents[precision], said = run(server, prompt)
            assert f"The switch serves sampler #sample: {precision}" in said and f"({precision}: 8)" in said
            assert "calls ran" not in run(server, prompt)[1]  # the cache still works
        own = node("Int8Attention", model=["load", 0], precision=precision, min_tokens=0, engine="reference")
        wired = prompt | {"own": own, "sample": node("KSampler", **prompt["sample"]["inputs"] | {"model": ["own", 0]})}
        assert torch.equal(run(server, wired)[0], latents[precision])
    assert not any(torch.equal(a, b) for a, b in itertools.combinations([stock, *latents.values()], 2))
    assert torch.equal(run(server, prompt)[0], stock)


def test_pictures_and_the_history_hold_the_prompt_as_it_was_queued(server, prompt):
    prompt["decode"] = node("StandInDecode", samples=["sample", 0])
    prompt["picture"] = node("SaveImage", images=["decode", 0], filename_prefix="switch")
    with switched(server):
        prompt_id, outputs = server.run(prompt)
    assert "8 of 8 calls" in server.log.read_text(errors="replace").rsplit("The switch serves", 1)[1]
    with Image.open(server.base / "output" / outputs["picture"]["images"][0]["filename"]) as picture:
        assert json.loads(picture.info["prompt"]) == server.result(prompt_id)["prompt"][2] == prompt


def test_another_packs_sampler_is_served_through_its_pipe_and_a_timer_counts_its_calls(server):
    prompt = {
        "load": node("StandInModel", family="wan_t2v"),
        "timer": node("Int8StepTimer", model=["load", 0]),
        "pipe": node("StandInPipe", model=["timer", 0]),
        "sample": node("StandInPipeSampler", pipe=["pipe", 0], family="wan_t2v"),
        "report": node("Int8TimingReport", latent=["sample", 0], timing=["timer", 1]),
    }
    with switched(server):
        (report,) = server.run(prompt)[1]["report"]["int8_report"]
    assert json.loads(report["json"])["runs"][0]["routing"]["int8_calls"] == 16


def test_a_prompt_with_a_nodes_former_name_is_served(server, prompt):
    prompt["former"] = node("T2IAdapterLoader", t2i_adapter_name="unused") | {"_meta": {}}
    with switched(server):
        assert "8 of 8 calls" in run(server, prompt)[1]


def test_a_bad_setting_leaves_the_prompt_unchanged_and_says_why(server, prompt):
    stock = run(server, prompt)[0]
    with switched(server, Precision="fastest"):
        latent, said = run(server, prompt)
    assert torch.equal(latent, stock) and "unchanged: the setting Int8Attention.Switch.Precision is 'fastest'" in said


@pytest.mark.parametrize(
    "broken", [node("NotInstalled"), node("KSampler", model=["nowhere", 0]), node("KSampler", model=["text", 0]), {}]
)
def test_a_bad_prompt_is_refused_as_it_is_without_the_switch(server, prompt, broken):
    def refusal():
        with pytest.raises(AssertionError, match="400") as refused:
            server.queue(prompt | {"sample": broken})
        return str(refused.value)

    with switched(server):
        with_switch = refusal()
    assert with_switch == refusal()
