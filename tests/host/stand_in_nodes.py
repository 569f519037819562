"""Copied into a test server's custom_nodes, these stand in for a VAE and for a slow node."""

import time
from pathlib import Path

import comfy.model_management
import folder_paths


class StandInDecode:
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def decode(self, samples):
        return (samples["samples"][:, :3].movedim(1, -1).flatten(0, -4).sigmoid(),)


class Gate:
    """Holds sampling at its third model call for as long as the file "gate" is in the base folder."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def wait(apply, call):
            third = call["c"]["transformer_options"]["sample_sigmas"][2]
            while call["timestep"][0] == third and (Path(folder_paths.base_path) / "gate").exists():
                comfy.model_management.throw_exception_if_processing_interrupted()
                time.sleep(0.05)
            return apply(call["input"], call["timestep"], **call["c"])

        gated = model.clone()
        gated.set_model_unet_function_wrapper(wait)
        return (gated,)


NODE_CLASS_MAPPINGS = {"StandInDecode": StandInDecode, "Gate": Gate}
