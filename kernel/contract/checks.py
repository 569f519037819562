"""Argument checks that the kernel and the reference share."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from .errors import AttentionError
from .tiles import MAX_HEAD_DIM, PRECISIONS, TARGETS

HALF_TYPES = (torch.float16, torch.bfloat16)
INPUT_TYPES = (*HALF_TYPES, torch.float32)
MASK_TYPES = (torch.bool, *INPUT_TYPES)
MAX_SCALE = 1e20
FLOAT32_MAX = torch.finfo(torch.float32).max


def check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dtypes: tuple[torch.dtype, ...]) -> None:
    """Ranks, dtypes, devices and shapes."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_dense(name, tensor)
        if tensor.dim() != 4:
            raise AttentionError(
                f"{name} has shape {tuple(tensor.shape)}; it must have 4 axes, [batch, heads, tokens, dim]", name
            )
        if tensor.dtype not in dtypes:
            raise AttentionError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}", name)
        for what, value, wanted in (
            ("dtype", tensor.dtype, q.dtype),
            ("device", tensor.device, q.device),
            ("batch size", tensor.shape[0], q.shape[0]),
            ("head dim", tensor.shape[3], q.shape[3]),
        ):
            if value != wanted:
                raise AttentionError(f"{name} has {what} {value}; it must have q's, {wanted}", name)
    if v.shape != k.shape:
        raise AttentionError(f"v has shape {tuple(v.shape)}; it must have k's, {tuple(k.shape)}", "v")
    heads, kv_heads = q.shape[1], k.shape[1]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise AttentionError(f"k has {kv_heads} heads; the count must divide q's, {heads}", "k")
    if mask is not None:
        _check_mask(mask, (*q.shape[:3], k.shape[2]), q.device)


def check_options(head_dim: int, scale: float | None, causal: bool, precision: str, target: str | None) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise AttentionError(f"q has head dim {head_dim}; the limit is {MAX_HEAD_DIM}", "q")
    if scale is not None and not (isinstance(scale, (float, Real)) and -MAX_SCALE <= scale <= MAX_SCALE):
        raise AttentionError(
            f"scale is {scale!r}; it must be None or a finite number up to {MAX_SCALE} in size", "scale"
        )
    if not isinstance(causal, int):
        raise AttentionError(f"causal is {causal!r}; it must be True or False", "causal")
    if precision not in PRECISIONS:
        raise AttentionError(f"precision is {precision!r}; it must be one of {PRECISIONS}", "precision")
    check_target(target)


def check_target(target: str | None) -> None:
    if target is not None and target not in TARGETS:
        raise AttentionError(f"target is {target!r}; it must be None or one of {TARGETS}", "target")


def check_k_range(k_range: float | Tensor | None, device: torch.device) -> None:
    if isinstance(k_range, Tensor):
        if k_range.numel() != 1 or k_range.dtype != torch.float32 or k_range.device != device:
            raise AttentionError(
                f"k_range is a {k_range.dtype} tensor of shape {tuple(k_range.shape)} on {k_range.device}; "
                f"it must be one float32 value on {device}",
                "k_range",
            )
    elif k_range is not None and not (isinstance(k_range, (float, Real)) and 0 < k_range < FLOAT32_MAX):
        raise AttentionError(f"k_range is {k_range!r}; it must be a finite number above 0, or None", "k_range")


def check_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    precision: str,
    target: str | None,
) -> None:
    check_tensors(q, k, v, mask, INPUT_TYPES)
    check_options(q.shape[3], scale, causal, precision, target)


def check_no_gradient(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise AttentionError(f"{name} requires a gradient; INT8 attention has none, so use torch.no_grad()", name)


def softmax_scale(scale: float | None, head_dim: int) -> float:
    return 1 / math.sqrt(max(head_dim, 1)) if scale is None else float(scale)


def _check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise AttentionError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor", name)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise AttentionError(f"{name} is sparse or nested; it must be a dense tensor", name)


def _check_mask(mask: Tensor, scores: tuple[int, ...], device: torch.device) -> None:
    _check_dense("mask", mask)
    if mask.dtype not in MASK_TYPES:
        raise AttentionError(f"mask is {mask.dtype}; it must be {' or '.join(map(str, MASK_TYPES))}", "mask")
    if mask.device != device:
        raise AttentionError(f"mask has device {mask.device}; it must have q's, {device}", "mask")
    if mask.dim() > 4 or any(
        size != 1 and size != full for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise AttentionError(
            f"mask has shape {tuple(mask.shape)}; it must broadcast to [batch, heads, queries, keys], {scores}", "mask"
        )
