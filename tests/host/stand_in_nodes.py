"""Copied into a test server's custom_nodes, these stand in for the nodes that need model files, and for a slow one."""

import time
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import folder_paths
import torch

from host import families


def stand_in(outputs, function, **inputs):
    members = {"RETURN_TYPES": outputs, "FUNCTION": "run", "CATEGORY": "testing", "run": staticmethod(function)}
    members["INPUT_TYPES"] = classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}})
    return type("StandIn", (), members)


def decode(samples):
    pictures = samples["samples"].unbind()[0] if samples["samples"].is_nested else samples["samples"]
    return (pictures[:, :3].movedim(1, -1).flatten(0, -4).sigmoid(),)


def upscale(samples):
    return ({"samples": torch.nn.functional.interpolate(samples["samples"], scale_factor=(1, 2, 2))},)


def prompt(family):
    work = families.workload(family)
    return work.positive, work.latent


def encode(frames):
    """To the shape of Wan's latents."""
    size = (len(frames) + 3) // 4, frames.shape[1] // 8, frames.shape[2] // 8
    return torch.nn.functional.adaptive_avg_pool3d(frames.mean(-1)[None, None], size).repeat(1, 16, 1, 1, 1)


def gated(model):
    """Holds sampling at its third step for as long as the file "gate" is in the base folder."""

    def wait(apply, call):
        third = call["c"]["transformer_options"]["sample_sigmas"][2]
        while call["timestep"][0] == third and (Path(folder_paths.base_path) / "gate").exists():
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)
        return apply(call["input"], call["timestep"], **call["c"])

    clone = model.clone()
    clone.set_model_unet_function_wrapper(wait)
    return (clone,)


def sample_pipe(pipe, family):
    return (families.workload(family).sample(pipe["model"], steps=2),)


NODE_CLASS_MAPPINGS = {
    "StandInPipe": stand_in(("BASIC_PIPE",), lambda model: ({"model": model},), model="MODEL"),
    "StandInPipeLoader": stand_in(("BASIC_PIPE",), lambda: ({"model": None},)),
    "StandInPipeSampler": stand_in(("LATENT",), sample_pipe, pipe="BASIC_PIPE", family="STRING"),
    "StandInModel": stand_in(("MODEL",), lambda family: (families.workload(family).model,), family="STRING"),
    "StandInPrompt": stand_in(("CONDITIONING", "LATENT"), prompt, family="STRING"),
    "StandInWanVae": stand_in(("VAE",), lambda: (SimpleNamespace(encode=encode),)),
    "StandInLatent": stand_in(("LATENT",), lambda family: (families.workload(family).latent,), family="STRING"),
    "StandInSameModel": stand_in(("MODEL",), lambda value: (value,), value="MODEL"),
    "StandInSameLatent": stand_in(("LATENT",), lambda value: (value,), value="LATENT"),
    "StandInAudio": stand_in(("LATENT",), lambda: ({"samples": torch.zeros(1, 8, 20, 16)},)),
    "StandInUpscale": stand_in(("LATENT",), upscale, samples="LATENT"),
    "StandInDecode": stand_in(("IMAGE",), decode, samples="LATENT"),
    "Gate": stand_in(("MODEL",), gated, model="MODEL"),
}
