"""Which calls the kernel, or its reference, can run and gains on."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernel
from .call import Call, call_shape, is_dense
from .tally import Shape

ENGINES = ("auto", "reference")
HALF_TYPES = (torch.float16, torch.bfloat16)
TOO_SHORT, SLOWER = SIZE_REFUSALS = ("shorter than min_tokens", "stock attention is faster at this size")


class Plan(NamedTuple):
    """What holds for every call with the same sizes, types and device."""

    shape: Shape | None
    kernel: str
    refusals: dict[str, str | None]  # per precision, why such calls are declined


class Engine:
    def __init__(self, name: str, min_tokens: int, stock_is_flash: bool = False) -> None:
        self._reference = name == "reference"
        self._attention = kernel.reference_attention if self._reference else kernel.attention
        self._types = (*HALF_TYPES, torch.float32) if self._reference else HALF_TYPES
        self._min_tokens = min_tokens
        self._stock_is_flash = stock_is_flash
        self._plans: dict[tuple, Plan] = {}

    def plan(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, heads_split: bool, grouped: bool
    ) -> Plan:
        masking = mask if mask is None else (mask.shape, mask.dtype)
        key = (q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, heads, masking, heads_split, grouped)
        plan = self._plans.get(key)
        if plan is None:
            shape = call_shape(q, k, v, heads, heads_split, grouped)
            head_dim = shape[4] if shape and 0 < shape[4] <= kernel.MAX_HEAD_DIM else kernel.MAX_HEAD_DIM
            try:
                name = "reference" if self._reference else kernel.kernel_name(q.device, head_dim=head_dim)
            except kernel.KernelUnavailable as error:
                plan = Plan(shape, "", dict.fromkeys(kernel.PRECISIONS, str(error)))
            else:
                plan = Plan(shape, name, {p: self._refusal(q, k, v, mask, shape, p) for p in kernel.PRECISIONS})
            self._plans[key] = plan
        return plan

    def run(self, plan: Plan, call: Call, precision: str, k_range: float) -> Tensor | None:
        """The result, or None if the kernel turns the call down: the plan then holds its reason."""
        q, k, v, mask, scale = call
        try:
            return self._attention(
                q, k, v, mask, scale=scale, precision=precision, k_range=None if k_range == 1 else k_range
            )
        except kernel.AttentionError as error:
            plan.refusals[precision] = str(error)
            return None

    def _refusal(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, shape: Shape | None, precision: str
    ) -> str | None:
        if shape is None:
            return "unknown tensor layout"
        if not q.dtype == k.dtype == v.dtype:
            return "mixed data types"
        if q.dtype not in self._types:
            return f"the model runs in {str(q.dtype).removeprefix('torch.')}, not fp16 or bf16"
        _, _, queries, keys, head_dim = shape
        if head_dim > kernel.MAX_HEAD_DIM:
            return f"head dim over {kernel.MAX_HEAD_DIM}"
        if 0 in shape:
            return "empty call"
        if self._min_tokens:
            return TOO_SHORT if min(queries, keys) < self._min_tokens else None
        against_flash = self._stock_is_flash and mask is None  # it takes no masks
        if self._reference or kernel.is_faster(q.device, *shape, precision, is_dense(mask), against_flash):
            return None
        return SLOWER
