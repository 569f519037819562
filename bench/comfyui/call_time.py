"""One attention call through ComfyUI's own hook, with and without the node. The guard is off."""

import functools
import statistics
from typing import Any

import torch

from ..meters import time_calls
from ..shapes import Shape
from .host import Host, tiny_workload

ROUNDS = 9
ROUND_MS = 10


def run(host: Host, shapes: list[Shape]) -> None:
    work = tiny_workload("wan")

    # The node holds the hook only inside a model call.
    def measure(_network: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        for shape in shapes:
            compare(shape, kwargs["transformer_options"], host.device)

    with work.model.model.diffusion_model.register_forward_pre_hook(measure, with_kwargs=True):
        work.sample(host.int8(work.model, max_error=0), steps=1)


def compare(shape: Shape, options: dict[str, Any], device: torch.device) -> None:
    from comfy.ldm.modules.attention import optimized_attention

    q, k, v = (
        torch.randn(shape.batch, tokens, shape.heads * shape.head_dim, device=device, dtype=torch.bfloat16)
        for tokens in (shape.queries, shape.keys, shape.keys)
    )
    calls = [functools.partial(optimized_attention, q, k, v, shape.heads, transformer_options=o) for o in ({}, options)]
    for call in calls:
        call()
    count = max(1, int(ROUND_MS / time_calls(calls[0], 1, device)[0]))
    rounds = [[time_calls(call, count, device)[0] for call in calls] for _ in range(ROUNDS if count > 1 else 3)]
    stock, ratio = statistics.median(r[0] for r in rounds), statistics.median(r[0] / r[1] for r in rounds)
    print(f"{shape.name:12} stock {stock:9.3f} ms, through the node {ratio:.3f}x")
