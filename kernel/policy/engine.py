"""Which calls the kernel, or its reference, can run and gains on."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.attention import SDPBackend

from ..calls.dense import attention
from ..calls.sparse import sparse_attention
from ..contract.checks import INPUT_TYPES
from ..contract.errors import KernelUnavailable
from ..contract.tiles import MAX_HEAD_DIM
from ..reference.attention import reference_attention, reference_sparse_attention
from ..runtime.cards import kernel_name
from ..runtime.speed_rule import ABOUT_EVEN, WORTHWHILE, is_faster, is_sparse_faster
from .call import Call
from .route import SLOWER, Detour, Route

ENGINES = ("auto", "reference")
WIDEST_SPARSE_HEAD = 128


class Fit(NamedTuple):
    """What holds for every call with the same sizes, types and device."""

    kernel: str | None  # None where it cannot run at all
    obstacle: str | None  # to every route
    refusals: dict[str, str | None]  # by the name of each route that was asked about, why such calls do not take it


class Engine:
    def __init__(self, name: str, min_tokens: int, stock_backends: tuple[SDPBackend, ...]) -> None:
        self._reference = name == "reference"
        self._min_tokens = min_tokens
        self._stock_backends = stock_backends
        self._fits: dict[tuple[object, ...], Fit] = {}

    def fit(self, call: Call) -> Fit:
        q, k, v, mask = call[:4]
        masking = None if mask is None else (mask.shape, mask.stride(), mask.dtype)
        tensors = (q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device)
        key = (tensors, masking, call.causal, call.lse_out is None)
        return self._fits.get(key) or self._fits.setdefault(key, self._examine(call))

    def refusal(self, route: Route, call: Call, fit: Fit) -> str | None:
        """For a call with no obstacle. The first question about a precision compiles and times it."""
        if route.name not in fit.refusals:
            not_sparse = self._sparse_refusal(call) if route.tolerance else None
            fit.refusals[route.name] = not_sparse or self._slower(route, call)
        return fit.refusals[route.name]

    def run(self, route: Route, call: Call) -> tuple[Tensor, Tensor | None]:
        """The result, and for a sparse route each head's density. Raises AttentionError as the kernel does."""
        q, k, v, mask = call[:4]
        options: dict[str, Any] = {"scale": call.scale, "precision": route.precision}
        if route.tolerance:
            sparse = reference_sparse_attention if self._reference else sparse_attention
            options |= {"seed": route.seed, "step": route.step, "text_last": route.text_last}
            return sparse(q, k, v, mask, tolerance=route.tolerance, return_density=True, **options)
        dense = reference_attention if self._reference else attention
        options |= {"causal": call.causal, "k_range": None if route.k_range == 1 else route.k_range}
        if call.lse_out is None:
            return dense(q, k, v, mask, **options), None
        result, lse = dense(q, k, v, mask, return_lse=True, **options)
        call.lse_out.copy_(lse)
        return result, None

    def _examine(self, call: Call) -> Fit:
        head_dim = call.q.shape[-1] if 0 < call.q.shape[-1] <= MAX_HEAD_DIM else MAX_HEAD_DIM
        try:
            name = "reference" if self._reference else kernel_name(call.q.device, head_dim=head_dim)
        except KernelUnavailable as error:
            return Fit(None, str(error), {})
        return Fit(name, self._obstacle(call), {})

    def _obstacle(self, call: Call) -> str | None:
        q, shape = call.q, call.shape
        if shape is None:
            return "unknown tensor layout"
        if not q.dtype == call.k.dtype == call.v.dtype:
            return "mixed data types"
        if q.dtype not in INPUT_TYPES:
            return f"the model runs in {str(q.dtype).removeprefix('torch.')}"
        _, _, queries, keys, head_dim = shape
        if head_dim > MAX_HEAD_DIM:
            return f"head dim over {MAX_HEAD_DIM}"
        if 0 in shape:
            return "empty call"
        return "shorter than min_tokens" if min(queries, keys) < self._min_tokens else None

    def _slower(self, route: Route, call: Call) -> str | None:
        q, shape = call.q, call.shape
        if self._reference or self._min_tokens or shape is None:
            return None
        kind: dict[str, Any] = {"dtype": q.dtype, "masked": call.mask is not None, "backends": self._stock_backends}
        kind["least_gain"] = ABOUT_EVEN if route.tolerance else WORTHWHILE
        return None if is_faster(q.device, *shape, route.precision, call.has_dense_mask, **kind) else SLOWER

    def _sparse_refusal(self, call: Call) -> str | None:
        if call.shape is None or call.causal or call.has_dense_mask or call.lse_out is not None:
            return Detour.DENSE_ONLY
        if self._reference or is_sparse_faster(call.q.device, *call.shape):
            return None
        return Detour.SHORT if call.shape[4] <= WIDEST_SPARSE_HEAD else Detour.DENSE_ONLY
