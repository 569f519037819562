"""Error of 8-bit attention on the activations of two small trained transformers.

The first run downloads the models and saves their q, k and v to FILE; it needs transformers and matplotlib. On a GPU,
it prints each kernel's relative L2 error in percent, against float64.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from int8_attention import kernel


def attention_inputs(model: str, layers: tuple[int, ...], **inputs: Tensor) -> dict[str, Tensor]:
    from transformers import AutoModel

    sdpa = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as spy:
        AutoModel.from_pretrained(model, dtype=torch.float32, attn_implementation="sdpa")(**inputs)
    found = {}
    for layer in layers:
        q, k, v = spy.call_args_list[layer].args[:3]
        for part, tensor in zip("qkv", (q, k, v), strict=True):
            per_query_head = tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1)
            found[f"{model.split('/')[1]} layer {layer:02}.{part}"] = per_query_head.bfloat16().contiguous()
    return found


def capture(side: int = 518, tokens: int = 1024) -> dict[str, Tensor]:
    from pydoc_data.topics import topics

    from matplotlib import cbook, image
    from transformers import AutoTokenizer

    file = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photo = torch.tensor(image.imread(file)).permute(2, 0, 1)[None] / 255
    pixels = (torch.nn.functional.interpolate(photo, (side, side), mode="bilinear") - 0.45) / 0.225
    language = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prose = topics["execmodel"] + topics["specialnames"]
    text = AutoTokenizer.from_pretrained(language)(prose, max_length=tokens, truncation=True, return_tensors="pt")
    vision = attention_inputs("facebook/dinov2-small", (0, 3, 6, 9, 11), pixel_values=pixels)
    return vision | attention_inputs(language, (1, 8, 15, 22, 29), input_ids=text.input_ids)


def contenders() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {
        "fast": kernel.attention,
        "fast@sm_89": partial(kernel.attention, target="sm_89"),
        "accurate": partial(kernel.attention, precision="accurate"),
        **{f"k_range {scale}": partial(kernel.attention, k_range=scale) for scale in (0.9, 0.7, 0.5)},
    }
    try:
        from comfy_kitchen import int8_attention

        found["kitchen"] = int8_attention
        from sageattention import sageattn

        found["sage"] = sageattn
    except ImportError as error:
        print(f"Not all peers are installed: {error}")
    return found


def measure(saved: dict[str, Tensor]) -> None:
    functions = contenders()
    errors: dict[str, list[float]] = {name: [] for name in functions}
    print(f"{torch.cuda.get_device_name():32}", *(f"{name:>11}" for name in functions))
    for layer in sorted({name[:-2] for name in saved}):
        q, k, v = (saved[f"{layer}.{part}"].cuda() for part in "qkv")
        exact = kernel.exact_attention(q.double(), k.double(), v.double())
        for name, function in functions.items():
            errors[name].append(100 * ((function(q, k, v) - exact).norm() / exact.norm()).item())
        print(f"{layer:32}", *(f"{column[-1]:11.2f}" for column in errors.values()))
    print(f"{'geometric mean':32}", *(f"{statistics.geometric_mean(column):11.2f}" for column in errors.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a .safetensors file to write or read")
    path = parser.parse_args().file
    with torch.no_grad():
        if not path.exists():
            save_file(capture(), path)
        if torch.cuda.is_available():
            measure(load_file(path))
        else:
            print(f"The activations are in {path}. Measuring needs a GPU.")
