"""Measures the speed rule afresh, and holds its choices against timings of the benchmark's shapes.

The exit code is 1 if it takes a call under 0.95x stock, leaves one over 1.15x, or could not be measured.
"""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from int8_attention import kernel
from int8_attention.bench.meters import time_calls
from int8_attention.bench.problem import DTYPES
from int8_attention.bench.shapes import SHAPES, Shape
from int8_attention.kernel.runtime import speed_rule
from int8_attention.kernel.runtime.cards import card_of
from int8_attention.kernel.runtime.speeds import Case, Speeds

LEAST_TAKEN, MOST_LEFT = 0.95, 1.15
ORDERS: dict[str, tuple[SDPBackend, ...]] = {"torch": (), "comfyui": speed_rule.FLASH_FIRST}
CARD = torch.device("cuda")


def measure_rule(case: Case) -> bool:
    q = torch.ones(1, 1, 128, case.head_dim, dtype=case.dtype, device=CARD)
    kernel.attention(q, q, q, precision=case.precision, target=case.target)  # compiles
    sdpa(q, q, q)
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    speeds = speed_rule.speeds_of(card_of(CARD), case)
    cost = f"{time.perf_counter() - began:.2f} s, {torch.cuda.max_memory_allocated() >> 20} MiB"
    print(f"{case.head_dim} channels ({cost}): {speeds}", flush=True)
    return isinstance(speeds, Speeds)


def true_gain(shape: Shape, case: Case, order: tuple[SDPBackend, ...]) -> float:
    q, k, v = (
        torch.randn(shape.batch, tokens, shape.heads, shape.head_dim, dtype=case.dtype, device=CARD).transpose(1, 2)
        for tokens in (shape.queries, shape.keys, shape.keys)
    )
    ours = partial(kernel.attention, q, k, v, causal=shape.causal, precision=case.precision, target=case.target)
    stock = partial(sdpa, q, k, v, is_causal=shape.causal)
    with sdpa_kernel(list(order), set_priority=True) if order else nullcontext():
        ours(), stock()
        milliseconds = time_calls(ours, 1, CARD)[0]
        count, rounds = min(int(10 / milliseconds) + 1, 100), 5 if milliseconds < 50 else 1
        return median(time_calls(stock, count, CARD)[0] / time_calls(ours, count, CARD)[0] for _ in range(rounds))


def count_misses(case: Case, order: tuple[SDPBackend, ...]) -> int:
    dims = sorted({shape.head_dim for shape in SHAPES.values()})
    misses = sum(not measure_rule(case._replace(head_dim=dim)) for dim in dims)
    for shape in SHAPES.values():
        sizes = (shape.batch, shape.heads, shape.queries, shape.keys, shape.head_dim)
        taken = kernel.is_faster(CARD, *sizes, case.precision, dtype=case.dtype, backends=order, target=case.target)
        gain = true_gain(shape, case, order)
        missed = gain < LEAST_TAKEN if taken else gain > MOST_LEFT
        print(f"{shape.name:<14} {'taken' if taken else 'left':<5} {gain:.2f}x{' MISS' * missed}", flush=True)
        misses += missed
    return misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=kernel.PRECISIONS, default="fast")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--stock", choices=ORDERS, default="torch", help="whose order of SDPA's backends to beat")
    parser.add_argument("--target", choices=kernel.TARGETS, help="force this architecture's code")
    chosen = parser.parse_args()
    backends = ORDERS[chosen.stock]
    with tempfile.TemporaryDirectory() as folder:
        kernel.set_cache_directory(folder)  # so that the rule in use stays as it is
        kind = Case(DTYPES[chosen.dtype], 0, chosen.precision, None, speed_rule.stock_of(backends), chosen.target)
        total = count_misses(kind, backends)
    print(f"{total} misses on {torch.cuda.get_device_name()}")
    sys.exit(total > 0)
