"""The nodes through a real server: prompt validation, the executor and its cache."""

import json

import pytest


def graph(**attention):
    links = {"positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    sampling = {**links, "seed": 0, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    widgets = {"precision": "fast", "min_tokens": 0, "engine": "reference"}
    return {
        "load": node("UNETLoader", unet_name="tiny_flux.safetensors", weight_dtype="default"),
        "text": node("RandomConditioning", tokens=16, width=4096, seed=0),
        "empty": node("EmptySD3LatentImage", width=128, height=128, batch_size=1),
        "int8": node("Int8Attention", model=["load", 0], **widgets, **attention),
        "sample": node("KSampler", model=["int8", 0], **sampling),
        "save": node("SaveLatent", samples=["sample", 0], filename_prefix="attention"),
    }


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def last_summary(server):
    log = (server.base / f"server-{server.url.rsplit(':', 1)[1]}.log").read_text(errors="replace")
    return [line for line in log.splitlines() if "INT8 Attention:" in line][-1]


def test_three_widgets_are_enough(server):
    server.run(graph())
    assert "8 of 8 calls ran in INT8 on reference" in last_summary(server)


def test_bad_text_is_refused_when_queued(server):
    with pytest.raises(AssertionError, match="runs backwards"):
        server.queue(graph(exact_blocks="5-2"))
    with pytest.raises(AssertionError, match=r"entry 2.*is not positive"):
        server.queue({**graph(timestep_scales=True, schedule=["list", 0]), "list": node("Int8Schedule", scales="1 0")})


def test_text_can_come_over_a_link(server):
    prompt = graph(exact_blocks=["one", 0], timestep_scales=True, schedule=["list", 0])
    server.run({**prompt, "one": node("PrimitiveString", value="1"), "list": node("Int8Schedule", scales=["one", 0])})
    assert "listed in exact_blocks: 2" in last_summary(server)


def test_a_profile_is_calibrated_saved_loaded_and_read_again_when_edited(server):
    prompt = graph(timestep_scales=True, schedule=["calibrate", 0])
    inputs = {**prompt["sample"]["inputs"], "model": ["load", 0]}
    prompt["calibrate"] = node("Int8Calibrate", **inputs, error_budget=0.05, min_tokens=0, engine="reference")
    prompt["keep"] = node("Int8SaveProfile", schedule=["calibrate", 0], name="served")
    prompt["show"] = node("PreviewImage", images=["calibrate", 1])
    ui = server.run(prompt)[1]
    path = server.base / "output" / "int8_profiles" / "served_00001.json"
    assert json.loads(path.read_text()) == json.loads(ui["calibrate"]["int8_calibration"][0]["profile"])

    prompt = graph(timestep_scales=True, schedule=["file", 0])
    prompt["file"] = node("Int8LoadProfile", profile=f"output/{path.name}")
    assert server.run(prompt)[1]["file"]["int8_schedule"][0]["kind"] == "profile"
    assert "(fast: 8)" in last_summary(server)
    path.write_text(path.read_text().replace('"fast"', '"accurate"'))
    server.run(prompt)
    assert "(accurate: 8)" in last_summary(server)
