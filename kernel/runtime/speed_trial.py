"""Times the kernel and stock attention in turn, at a few lengths, in little time and memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median, quantiles
from time import monotonic

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cards import Card
from .launch import Options, launch
from .plan import Extras
from .speeds import Case, Speeds
from .stages import recording_into

LENGTHS = (1024, 2048, 4096, 8192)
BUDGET_SECONDS = 0.5
MOST_BYTES = 200 << 20  # q, k, v, a result, scratch and a mask

_TENSOR_BYTES = 24 << 20
_LONGEST_DENSE_MASK = 2048
_ROWS_PER_MULTIPROCESSOR = 768  # several waves of blocks, and about the same time on a small card as on a large one
_SHORTEST = 128
_SAMPLE_SECONDS, _MOST_CALLS = 0.003, 50
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 9
_MOST_SPREAD = 0.1
_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: "FlashAttention-2",
    SDPBackend.CUDNN_ATTENTION: "cuDNN",
    SDPBackend.EFFICIENT_ATTENTION: "memory-efficient attention",
}

# Not looked up in torch.nn.functional, where a program may have put ours.
_sdpa = torch._C._nn.scaled_dot_product_attention

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Unmeasured(Exception):
    """The timings cannot be had, or cannot be trusted."""


class _Series:
    """The times of one call, over the rounds."""

    def __init__(self, call: Callable[[], object], scope: Callable[[], AbstractContextManager[object]]) -> None:
        self._call, self._scope = call, scope
        self.seconds: list[float] = []
        self._time(1)  # compiles
        self._count = min(int(_SAMPLE_SECONDS / self._time(1)) + 1, _MOST_CALLS)

    def sample(self) -> None:
        self.seconds.append(self._time(self._count))

    def _time(self, count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with self._scope():
            start.record()
            for _ in range(count):
                self._call()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count


def measure(card: Card, case: Case) -> Speeds:
    """Raises Unmeasured, and whatever the two kernels raise. The caller's modes and random state play no part."""
    with (
        torch.cuda.device(card.device),
        torch._C.DisableTorchFunction(),
        torch.autocast("cuda", enabled=False),
        torch.no_grad(),
        recording_into(None),
    ):
        # Windows would move tensors to the host's memory without a word, and that would be timed.
        if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < MOST_BYTES:
            raise Unmeasured("the card's memory was full")
        return _measure(card, case)


def _measure(card: Card, case: Case) -> Speeds:
    def kernel(inputs: Inputs) -> _Series:
        options = Options(None, False, case.precision, case.target)
        return _Series(partial(launch, *inputs, options, Extras()), nullcontext)

    scope = partial(sdpa_kernel, list(case.stock.backends), set_priority=True) if case.stock.ordered else nullcontext
    lengths = [length for length in LENGTHS if case.mask != "dense" or length <= _LONGEST_DENSE_MASK]
    noise = _noise(card, case)
    rows = noise.shape[1]
    ours, stock = [], []
    for length in lengths:
        inputs = _inputs(noise, rows // length, length, case)
        with scope():
            backend = SDPBackend(torch._fused_sdp_choice(*inputs))
        if backend not in _BACKENDS:  # it would hold every score in memory
            raise Unmeasured("torch has no fused attention for such calls")
        ours.append(kernel(inputs))
        stock.append(_Series(partial(_sdpa, *inputs), scope))
    shortest = kernel(_inputs(noise, 1, _SHORTEST, case))

    _take_turns([shortest, *(series for pair in zip(ours, stock, strict=True) for series in pair)])
    costs = [median(series.seconds) / (rows * length) for series, length in zip(ours, lengths, strict=True)]
    stock_costs = [cost * _gain(*pair) for cost, *pair in zip(costs, ours, stock, strict=True)]
    return Speeds(_BACKENDS[backend], median(shortest.seconds), lengths, costs, stock_costs)


def _noise(card: Card, case: Case) -> Tensor:
    """The rows of q, k and v, which every length shares out among its heads."""
    fitting = _TENSOR_BYTES // (case.head_dim * case.dtype.itemsize)
    rows = max(min(_ROWS_PER_MULTIPROCESSOR * card.multiprocessors, fitting) // LENGTHS[-1], 1) * LENGTHS[-1]
    generator = torch.Generator(card.device).manual_seed(0)
    return torch.randn(3, rows, case.head_dim, dtype=case.dtype, device=card.device, generator=generator)


def _inputs(noise: Tensor, heads: int, length: int, case: Case) -> Inputs:
    """Token-major, as a model's are."""
    q, k, v = noise[:, : heads * length].unflatten(1, (1, length, heads)).transpose(2, 3)
    if case.mask is None:
        return q, k, v, None
    return q, k, v, noise.new_zeros(1, 1, length if case.mask == "dense" else 1, length)


def _take_turns(everyone: list[_Series]) -> None:
    """A call inherits the clock speed that the one before it left, so every other round runs backwards."""
    began = monotonic()
    for done in range(1, _MOST_ROUNDS + 1):
        for series in everyone if done % 2 else reversed(everyone):
            series.sample()
        round_seconds = (monotonic() - began) / done
        if round_seconds * _LEAST_ROUNDS > BUDGET_SECONDS:
            raise Unmeasured("the card was too slow or too busy")
        if round_seconds * (done + 1) > BUDGET_SECONDS:
            return


def _gain(ours: _Series, stock: _Series) -> float:
    """From neighbouring samples, so that a drifting clock cancels."""
    gains = [theirs / own for own, theirs in zip(ours.seconds, stock.seconds, strict=True)]
    low, middle, high = quantiles(gains, method="inclusive")
    if high - low > _MOST_SPREAD * middle:
        raise Unmeasured("the timings were noisy")
    return middle
