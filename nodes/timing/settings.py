"""The settings of a sampler run that decide how long its steps take."""

from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ..sampling.hook import KEY

CHOOSE_THEIR_STEPS = ("dpm_adaptive", "dpm_fast")


def sampler_settings(guider: Any, sampler: Any, sigmas: torch.Tensor, *_: Any, **__: Any) -> dict[str, Any]:
    """Figures for a run, from the arguments of ComfyUI's outer sample call."""
    function = getattr(sampler, "sampler_function", None)
    name = getattr(function, "__name__", type(sampler).__name__).removeprefix("sample_").removesuffix("_function")
    patcher = guider.model_patcher
    # Guiders for several prompts have cfg1 and cfg2, or one for video and one for audio.
    cfg = [value for key, value in vars(guider).items() if "cfg" in key and isinstance(value, int | float)]
    int8 = patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)
    return {
        "int8_settings": int8[-1].main_settings() if int8 else None,
        "planned_steps": None if name in CHOOSE_THEIR_STEPS else len(sigmas) - 1,
        "settings": {
            "model": f"{type(patcher.model.model_config).__name__}, {patcher.model_size() / 2**30:.2f} GiB",
            "patched_weights": len(patcher.patches),
            "sampler": name,
            "cfg": cfg,
            "sigmas": [round(sigma, 5) for sigma in sigmas.tolist()],
        },
    }
