"""Run a diffusers pipeline with stock and with INT8 attention on one seed, and compare speed, memory and pixels."""

import argparse
import itertools
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from int8_attention.kernel import diffusers as int8


def generate(pipeline: Any, arguments: argparse.Namespace, name: str) -> numpy.ndarray:
    """Save one image, print its step time and peak memory, and return its pixels."""
    on_gpu = torch.cuda.is_available()
    step_ends = []

    def note_time(_pipeline: Any, _step: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if on_gpu:
            torch.cuda.synchronize()
        step_ends.append(time.perf_counter())
        return tensors

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    image: Image.Image = pipeline(
        prompt=arguments.prompt,
        height=arguments.size,
        width=arguments.size,
        num_inference_steps=arguments.steps,
        generator=torch.Generator().manual_seed(arguments.seed),
        callback_on_step_end=note_time,
    ).images[0]
    image.save(arguments.output / f"{name}.png")
    # The first step, which loads and compiles, has no start time and so is left out.
    step_ms = 1e3 * statistics.median(end - start for start, end in itertools.pairwise(step_ends))
    memory = f", peak memory {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if on_gpu else ""
    print(f"{name}: median step {step_ms:.1f} ms{memory}")
    return numpy.asarray(image, dtype=float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an image pipeline: its Hub id or folder")
    parser.add_argument("--prompt", default="a lighthouse on a cliff at dawn, with a sign that reads INT8")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=("fast", "accurate"), default="fast")
    parser.add_argument("--sparsity", choices=("off", "balanced", "aggressive"), default="off")
    parser.add_argument("--timestep-scales", type=float, nargs="+")
    parser.add_argument("--min-tokens", type=int, default=0, help="1 runs every call in INT8, even where it is slower")
    parser.add_argument("--engine", choices=int8.ENGINES, default="auto", help="reference works without a GPU")
    parser.add_argument("--offload", action="store_true", help="keep idle models in system memory")
    parser.add_argument("--output", type=Path, default=Path(), help="folder for stock.png and int8.png")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, because the first step is not timed")
    arguments.output.mkdir(parents=True, exist_ok=True)

    pipeline = DiffusionPipeline.from_pretrained(arguments.model, torch_dtype=torch.bfloat16)
    if arguments.offload:
        pipeline.enable_model_cpu_offload()
    elif torch.cuda.is_available():
        pipeline.to("cuda")

    stock = generate(pipeline, arguments, "stock")
    patch = int8.enable(
        pipeline,
        precision=arguments.precision,
        timestep_scales=arguments.timestep_scales,
        min_tokens=arguments.min_tokens,
        engine=arguments.engine,
        sparsity=arguments.sparsity,
    )
    difference = numpy.abs(generate(pipeline, arguments, "int8") - stock)

    print(f"calls in INT8: {patch.int8_calls}, declined: {dict(patch.declined) or 0}")
    print(patch.summary())
    psnr = 10 * math.log10(255**2 / numpy.mean(difference**2)) if difference.any() else math.inf
    print(f"pixel difference of 255: mean {difference.mean():.2f}, maximum {difference.max():.0f}, PSNR {psnr:.1f} dB")


if __name__ == "__main__":
    main()
