"""Sparsity on 4 steps in two samplers, each with its own node, as people run Wan 2.2.

Random weights leave no tiles to skip, so ComfyUI's Wan gets those of the small trained model.
"""

import dataclasses
import statistics
from typing import Any

import torch
from host import models

from ..meters import Stopwatch
from ..quality.judge import SHIFT, psnr
from ..quality.model import HEADS, HIDDEN, WIDTH, SmallWan
from ..quality.video import CHANNELS, LAYERS, PATCH, WAN_480P, Grid
from .host import Host, timed, without_collection

STEPS = 4
SAMPLERS = ({"last_step": 2}, {"start_step": 2, "disable_noise": True})
SPARSITIES = ("off", "balanced", "aggressive")
ROUNDS = 3
TINY_GRID = Grid(2, 3, 4)


def run(host: Host, trained: SmallWan, grid: Grid | None = None) -> None:
    grid = grid or (TINY_GRID if host.tiny else WAN_480P)
    videos, words, rounds = (1, 16, 1) if host.tiny else (trained.seeds_per_batch, 512, ROUNDS)
    work = as_workload(trained, grid, videos, words, torch.float32 if host.device.type == "cpu" else torch.float16)
    stages = {"stock": [work.model] * 2}
    for name in SPARSITIES:
        stages[name] = [host.int8(work.model, sparsity=name) for _ in range(2)]

    decoded, densities = {}, {}
    for label, pair in stages.items():  # not timed, since it compiles
        latent, densities[label] = sample(host, work, pair, Stopwatch(host.device))
        decoded[label] = trained.decode(work.model.model.process_latent_in(latent))
    times: dict[str, list[float]] = {label: [] for label in stages}
    for _ in range(rounds):
        for label, pair in stages.items():
            watch = Stopwatch(host.device)
            sample(host, work, pair, watch)
            times[label].append(watch.total_ms())

    print(f"small wan, {videos} x {grid.frames * grid.rows * grid.columns} tokens, {STEPS} steps in two samplers")
    ms = {label: statistics.median(each) for label, each in times.items()}
    for label in stages:
        speeds = " ".join(f"{ms[other] / ms[label]:6.3f}x {other}" for other in ("stock", "off"))
        line = f"  {label:10} {ms[label]:9.1f} ms {speeds}"
        if label != "stock":
            shares = " and ".join("none" if share is None else f"{share:.0%}" for share in densities[label])
            line += f" {statistics.median(psnr(decoded[label], decoded['stock'])):5.1f} dB, probed density {shares}"
        print(line)


def as_workload(trained: SmallWan, grid: Grid, videos: int, words: int, dtype: torch.dtype) -> Any:
    """ComfyUI's Wan with these weights. Its cross-attention runs, and adds nothing."""
    latent = (videos, CHANNELS, grid.frames, PATCH * grid.rows, PATCH * grid.columns)
    sizes = {"dim": WIDTH, "ffn_dim": HIDDEN, "num_heads": HEADS, "num_layers": LAYERS, "text_dim": 64}
    work = models.workload("wan", (latent, words, 64), dtype, **sizes)
    network = work.model.model.diffusion_model
    for name, weight in trained.named_parameters():
        network.get_parameter(name).data.copy_(weight)
    for block in network.blocks:
        block.cross_attn.o.weight.data.zero_()
    work.model.model.model_sampling.set_parameters(shift=SHIFT)
    return work


def sample(host: Host, work: Any, pair: list[Any], watch: Stopwatch) -> tuple[torch.Tensor, list[float | None]]:
    """The latent, and the density that each sampler's node reported."""
    densities = []
    for model, options in zip(pair, SAMPLERS, strict=True):
        with without_collection():
            latent = work.sample(timed(model, watch), STEPS, **options)
        densities.append(None if model is work.model else host.summary()["density"])
        work = dataclasses.replace(work, latent=latent)
    return work.latent["samples"], densities
