"""Which calls the kernel runs faster than stock attention: as measured on the card, or else by the table."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from ..contract.checks import INPUT_TYPES
from ..contract.tiles import MAX_HEAD_DIM
from . import speed_store
from .cards import Card, card_of
from .speed_table import limits_for
from .speed_trial import Unmeasured, measure
from .speeds import Case, Speeds, Stock, effective_length

# A smaller gain in attention alone is lost in a whole step, and within the error of the measurement.
WORTHWHILE = 1.05
ABOUT_EVEN = 0.9  # from here, skipping tiles makes up the rest
_ENABLED = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}
FLASH_FIRST = tuple(_ENABLED)

# Smaller calls have too little to gain to be worth a compile and a measurement.
_LEAST_LENGTH = 512
_LEAST_WORK = 5e8
# Shorter rows have few tiles to leave out, and smaller calls do not pay for the survey's launches.
_LEAST_SPARSE_KEYS = 8192
_LEAST_SPARSE_SCORES = 1e9

_log = logging.getLogger("int8_attention")
_known: dict[tuple[Card, Case], Speeds | str] = {}


def is_faster(
    device: torch.device | str,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    precision: str,
    dense_mask: bool = False,
    against_flash: bool = False,
    *,
    dtype: torch.dtype = torch.float16,
    masked: bool = False,
    backends: Sequence[SDPBackend] = (),
    target: str | None = None,
    least_gain: float = WORTHWHILE,
) -> bool:
    """Whether the whole call, quantization included, should beat SDPA on `device`.

    The first question about a kind of call times both, and the answer is kept beside the compiled kernels.

    Args:
        dense_mask, masked: whether the call has a mask that differs from query to query, and whether it has any.
        backends: the order in which SDPA is told to try its backends, if it is not torch's own.
        against_flash: short for an order that starts with FlashAttention-2.
        least_gain: the measured speed over SDPA's that counts as beating it.
    """
    card, scores, length = card_of(device), batch * heads * queries * keys, effective_length(queries, keys)
    work = scores * max(head_dim, 64)  # below 64 channels the softmax sets the time
    if length < _LEAST_LENGTH or work < _LEAST_WORK or not 0 < head_dim <= MAX_HEAD_DIM or dtype not in INPUT_TYPES:
        return False
    stock = stock_of(backends or FLASH_FIRST * against_flash)
    case = Case(dtype, head_dim, precision, "dense" if dense_mask else "keys" if masked else None, stock, target)
    speeds = speeds_of(card, case)
    if isinstance(speeds, Speeds):
        return speeds.gain(length, scores) >= least_gain
    limits = limits_for(card.name, card.capability, _runs_flash(case))
    return limits is not None and limits.allow(length, work, head_dim, precision, dense_mask)


def is_sparse_faster(
    device: torch.device | str, batch: int, heads: int, queries: int, keys: int, head_dim: int, dense_mask: bool = False
) -> bool:
    """Whether `sparse_attention` should beat `attention` on a video, and cost little where it cannot."""
    if dense_mask or head_dim > MAX_HEAD_DIM or not card_of(device).tiles(None, head_dim, "fast").can_be_sparse(keys):
        return False
    return is_long_enough_for_sparsity(batch, heads, queries, keys)


def is_long_enough_for_sparsity(batch: int, heads: int, queries: int, keys: int) -> bool:
    return keys >= _LEAST_SPARSE_KEYS and queries >= 1024 and batch * heads * queries * keys >= _LEAST_SPARSE_SCORES


def describe_rule(
    device: torch.device, dtype: torch.dtype, head_dim: int, precision: str, backends: Sequence[SDPBackend] = ()
) -> str:
    """What `is_faster` goes by for such calls without a mask."""
    speeds = speeds_of(card_of(device), Case(dtype, head_dim, precision, None, stock_of(backends)))
    return str(speeds) if isinstance(speeds, Speeds) else f"estimated, since it could not be measured ({speeds})"


def forget_rule(device: torch.device) -> None:
    """Has every kind of call measured again when it is next asked about. Raises OSError if a file stays."""
    card = card_of(device)
    with card.lock:
        for key in list(_known):
            if key[0].name == card.name:
                _known.pop(key, None)
        speed_store.erase(card)


def stock_of(backends: Sequence[SDPBackend]) -> Stock:
    if backends:
        return Stock(tuple(backends), ordered=True)
    return Stock(tuple(backend for backend, enabled in _ENABLED.items() if enabled()), ordered=False)


def speeds_of(card: Card, case: Case) -> Speeds | str:
    """The speeds, or why there are none. Neither changes in this process, and only speeds outlast it."""
    if known := _known.get((card, case)):
        return known
    with card.lock:
        try:
            found = _known.get((card, case)) or speed_store.read(card, case) or _measure_and_store(card, case)
        except Exception as error:  # whatever it was, the call must still run
            found = str(error) if isinstance(error, Unmeasured) else type(error).__name__
            _log.info("INT8 attention could not time %s, and goes by estimates: %s", card.name, str(error))
        if found is None:
            return "a graph is being made"
        _known[card, case] = found
        return found


def _measure_and_store(card: Card, case: Case) -> Speeds | None:
    with torch.cuda.device(card.device):
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return None
    speeds = measure(card, case)
    if earlier := speed_store.read(card, case):  # another process was quicker, and may have made pictures by it
        return earlier
    speed_store.write(card, case, speeds)
    return speeds


def _runs_flash(case: Case) -> bool:
    first = case.stock.ordered and case.stock.backends[0] == SDPBackend.FLASH_ATTENTION
    return first and case.mask is None and case.dtype != torch.float32 and cuda.is_flash_attention_available()
