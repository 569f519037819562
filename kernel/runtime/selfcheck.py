"""Each variant must match exact attention once on a card before it serves calls there."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from ..contract import masks
from ..contract.checks import check_options, softmax_scale
from ..contract.errors import KernelUnavailable
from ..contract.sparsity import Sparsity
from ..jit.errors import JitError
from ..reference.attention import reference_sparse_attention
from ..reference.exact import exact_attention
from .cards import Card, card_of
from .plan import Extras, Plan
from .stages import recording_into
from .variants import Variant

# Healthy variants give about 0.02; a misplaced key or channel gives several times the limit.
LIMIT = 0.05
# More key tiles than any pipeline has stages, several blocks of queries, and a tail in both.
_QUERIES, _KEYS = 333, 695
_DENSITY = 0.5

_log = logging.getLogger("int8_attention")
_verdicts: dict[tuple[Card, Variant], float | str] = {}


def self_check(device: torch.device | str, precision: str = "fast", target: str | None = None) -> float:
    """The relative error of a small fp16 call on `device`. Raises KernelUnavailable if it cannot run or is wrong."""
    check_options(128, None, False, precision, target)
    card = card_of(device)
    return verify(card, Variant(card.tiles(target, 128, precision), torch.float16))


def verify(card: Card, variant: Variant, measure: bool = True) -> float:
    """The variant's error on this card, measured once; NaN until then. One that fails stays off."""
    with card.lock:
        if measure and (card, variant) not in _verdicts:
            _verdicts[card, variant] = _judge(card, variant)
    verdict = _verdicts.get((card, variant), torch.nan)
    if isinstance(verdict, str):
        raise KernelUnavailable(verdict)
    return verdict


def _judge(card: Card, variant: Variant) -> float | str:
    try:
        error = _measure(card, variant)
        if error <= LIMIT:
            return error
        cause = f"its self-check gave an error of {error:.3f}, and the limit is {LIMIT}"
    except (KernelUnavailable, JitError) as failure:
        cause = str(failure)
    message = (
        f"The INT8 kernel ({variant}) is turned off on {card.name}: {cause}. "
        'Please report this as a bug, with the report of the "int8_check_your_card" workflow in ComfyUI, '
        "or elsewhere the output of `int8-attention doctor`."
    )
    _log.warning(message)
    return message


@torch.no_grad()
def _measure(card: Card, variant: Variant) -> float:
    """The worst head's relative error. Inputs and the exact result come from the CPU and from a private generator."""
    generator = torch.Generator().manual_seed(0)
    dim = variant.tiles.head_dim

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    queries = _KEYS if variant.causal or variant.sparse else _QUERIES
    q, k, v = ((noise(1, 2, n, dim) + 0.5 * noise(1, 2, 1, dim)).to(variant.dtype) for n in (queries, _KEYS, _KEYS))
    v = v - v.mean(2, keepdim=True)  # a mean would pass through a broken loop, and hide it
    mask = None
    if variant.mask_dtype is not None:
        mask = noise(queries if variant.dense_mask else 1, _KEYS)
        keep = mask > -0.5
        mask = keep if variant.mask_dtype == torch.bool else mask.masked_fill(~keep, -torch.inf).to(variant.mask_dtype)
    extras = Extras()
    if variant.sparse:
        # On these inputs a draw is far from exact attention, so it is held to the same draw in plain torch.
        precision, target = "fast" if variant.tiles.fast else "accurate", variant.tiles.target
        exact = reference_sparse_attention(q, k, v, mask, density=_DENSITY, precision=precision, target=target).float()
        extras = Extras(sparsity=Sparsity(0.0, _DENSITY))
    else:
        exact = exact_attention(q, k, v, mask, causal=variant.causal)

    q, k, v = (tensor.to(card.device) for tensor in (q, k, v))
    prepared = masks.for_kernel(None if mask is None else mask.to(card.device), 1, variant.causal)
    with recording_into(None):
        out = Plan(card, variant, q, k, v, prepared, softmax_scale(None, dim)).run(q, k, v, prepared, extras)
    difference = out.cpu() - exact
    if variant.sparse:
        # Rounding can tip a rare draw, so the worst quarter of the rows is let off, but for NaN.
        return (difference.norm(dim=3) / exact.norm(dim=3)).quantile(0.75).item()
    return (difference.norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).max().item()
