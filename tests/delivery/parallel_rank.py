"""One of two processes that share a model's tokens through diffusers: `parallel_rank.py RANK FOLDER DEVICE`."""

import functools
import json
import sys
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import conftest  # noqa: F401 (it loads the checkout as int8_attention)
import tiny_pipelines
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh

from int8_attention.kernel import diffusers as int8

# Model, way of sharing, attention backend, and the keywords of `enable` if it is called.
CASES = {
    "ulysses": ("wan", "ulysses_degree", "int8", {}),
    "ulysses on the default backend": ("wan", "ulysses_degree", "native", {}),
    "ulysses with a padding mask": ("qwen_image", "ulysses_degree", "int8", {}),
    "ring": ("wan", "ring_degree", "int8", {}),
    "ring_anything": ("wan", "ring_anything", "int8", {}),
    "ring without enable": ("flux", "ring_degree", "int8", None),
    "ring with an exact block": ("flux", "ring_degree", "int8", {"exact_blocks": "0"}),
    "ring with a padding mask": ("qwen_image", "ring_degree", "int8", {}),
}


def distance(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def run(device, model, way, backend, keywords):
    """In float32, since a 16-bit model's own rounding would hide a wrong merge."""
    pipeline = getattr(tiny_pipelines, model)().to(device)
    denoisers = [part for name, part in pipeline.components.items() if name.startswith("transformer")]
    engine = {"engine": "reference" if device == "cpu" else "auto", "min_tokens": 1}
    sample = functools.partial(tiny_pipelines.sample, pipeline, steps=2)
    stock = sample()
    patch = int8.register_backend(**engine)
    for denoiser in denoisers:
        denoiser.set_attention_backend(backend)
    if keywords is not None:
        patch = int8.enable(pipeline, **engine, **keywords)
    single, single_calls = sample(), patch.int8_calls
    sharing = {"ring_degree": 2, way: True} if way == "ring_anything" else {way: 2}
    config = ContextParallelConfig(**sharing)
    mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    for denoiser in denoisers:
        denoiser.enable_parallelism(config=ContextParallelConfig(**sharing, mesh=mesh))
    try:
        shared = sample()
    except ValueError as error:
        return {"refused": str(error)}
    return {
        "single_from_stock": distance(single, stock),
        "from_single": distance(shared, single),
        "from_stock": distance(shared, stock),
        "calls": patch.int8_calls - single_calls,
        "declined": list(patch.declined),
    }


def through_the_host(collective):
    """NCCL refuses two ranks on one card, and gloo does not take a card's tensors for every collective."""
    return lambda tensor, *args, **kwargs: collectives.wait_tensor(collective(tensor.cpu(), *args, **kwargs)).cuda()


if __name__ == "__main__":
    rank, folder, device = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    if device != "cpu":
        del CASES["ring_anything"]  # it also gathers lengths, by a collective that is not replaced here
        for name in ("all_gather_tensor", "all_to_all_single"):
            setattr(collectives, name, through_the_host(getattr(collectives, name)))
    backend = "cpu:gloo" if device == "cpu" else "gloo"  # diffusers looks for "cpu" in it
    dist.init_process_group(backend, (folder / "meeting").as_uri(), timedelta(seconds=90), world_size=2, rank=rank)
    results = {name: run(device, *case) for name, case in CASES.items()}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
