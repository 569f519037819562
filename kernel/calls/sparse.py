"""The public sparse call, as a direct launch and as a torch operator."""

from __future__ import annotations

from typing import Any, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix
from ..contract.checks import check_call, check_no_gradient
from ..contract.sparsity import TOLERANCES, Sparsity
from ..reference.exact import token_major_like
from ..runtime.launch import Options, is_direct, launch
from ..runtime.plan import Extras


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    tolerance: float = TOLERANCES["balanced"],
    density: float | None = None,
    seed: int = 0,
    scale: float | None = None,
    precision: str = "fast",
    target: str | None = None,
    return_density: bool = False,
    step: int = 0,
    text_last: bool = False,
) -> Any:
    """`attention` on a random choice of key tiles, each weighted to make up for those left out.

    It runs dense with a mask that differs between queries, with a head dim over 128, and past 8,192 key tiles.

    Args:
        q, k, v, mask, scale, precision, target: as for `attention`.
        tolerance: the relative L2 error that drawing may add to a block of queries, by an estimate made on the device.
        density: the share of live tiles to draw, instead. With 1 the result is `attention`'s, bit for bit.
        seed: with the head and the place of the queries, it decides the random numbers.
        return_density: also return the share of tiles that each head computed, float32 [batch, heads].
        step: of the sampling run. Calls with one seed and successive steps have errors that cancel.
        text_last: the prompt's tokens follow the video's. CFG's prompts then share their draws whatever their lengths,
            as they do by default where the text comes first.

    Raises:
        AttentionError: for bad input, and as KernelUnavailable where the kernel cannot run.
    """
    sparsity = Sparsity(tolerance, density, seed, step)
    sparsity.check()
    direct = is_direct(q, k, v, mask)
    if return_density or not direct:
        check_call(q, k, v, mask, scale, False, precision, target)
    if direct:
        options = Options(scale, False, precision, target, sparse=density != 1, text_last=bool(text_last))
        out, drawn = _run(q, k, v, mask, options, sparsity, return_density)
    else:
        check_no_gradient(q, k, v, mask)
        draws = float(tolerance), float(density or 0), seed, step, bool(text_last)
        out, drawn = _operator(q, k, v, mask, *draws, scale, precision, target)
    return (out, drawn) if return_density else out


def _run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, sparsity: Sparsity, return_density: bool
) -> tuple[Tensor, Any]:
    drawn = q.new_ones(q.shape[:2], dtype=torch.float32) if return_density else None
    return launch(q, k, v, mask, options, Extras(density=drawn, sparsity=sparsity)), drawn


@torch.library.custom_op(add_op_namespace_prefix("sparse_attention"), mutates_args=())
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Optional[Tensor],  # noqa: UP045 (torch 2.7 reads these annotations, and knows only this form)
    tolerance: float,
    density: float,
    seed: int,
    step: int,
    text_last: bool,
    scale: Optional[float],  # noqa: UP045
    precision: str,
    target: Optional[str],  # noqa: UP045
) -> tuple[Tensor, Tensor]:
    options = Options(scale, False, precision, target, sparse=density != 1, text_last=text_last)
    return _run(q, k, v, mask, options, Sparsity(tolerance, density, seed, step), True)


@_operator.register_fake
def _(q: Tensor, *_arguments: object, **_keywords: object) -> tuple[Tensor, Tensor]:
    return token_major_like(q, q.dtype), q.new_empty(q.shape[:2], dtype=torch.float32)
