"""One attention call through ComfyUI's own hook, with and without the node at its default settings.

Run `python tests/host/call_time.py SHAPE...` on a GPU. The guard is off here: step_time.py measures its cost.
"""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from host import comfyui, models, step_time

ROUNDS = 9
ROUND_MS = 10


def milliseconds(call, count):
    watch = step_time.Stopwatch()
    watch.mark()
    for _ in range(count):
        call()
    watch.mark()
    return watch.intervals()[0] / count


def compare(shape, options, device):
    from comfy.ldm.modules.attention import optimized_attention

    q, k, v = (
        torch.randn(shape.batch, tokens, shape.heads * shape.head_dim, device=device, dtype=torch.bfloat16)
        for tokens in (shape.queries, shape.keys, shape.keys)
    )
    calls = [functools.partial(optimized_attention, q, k, v, shape.heads, transformer_options=o) for o in ({}, options)]
    for call in calls:
        call()
    count = max(1, int(ROUND_MS / milliseconds(calls[0], 1)))
    rounds = [[milliseconds(call, count) for call in calls] for _ in range(ROUNDS if count > 1 else 3)]
    stock, ratio = statistics.median(r[0] for r in rounds), statistics.median(r[0] / r[1] for r in rounds)
    print(f"{shape.name:12} stock {stock:9.3f} ms, through the node {ratio:.3f}x")


def main(host, names):
    shapes, work = host.module("bench.shapes").select(names), models.tiny("wan")

    # The node's hook only exists inside a model call.
    def measure(_block, args, kwargs):
        for shape in shapes:
            compare(shape, kwargs["transformer_options"], args[0].device)

    with work.model.model.diffusion_model.blocks[0].register_forward_pre_hook(measure, with_kwargs=True):
        work.sample(host.run("Int8Attention", model=work.model, max_error=0)[0], steps=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as base:
        main(comfyui.load(base), sys.argv[1:] or ["image"])
