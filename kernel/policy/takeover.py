"""Takes over torch's scaled_dot_product_attention in one thread, for as long as a `with` block lasts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..calls.sdpa import as_autocast_would, torch_attention
from .call import Call
from .route import Declined


class SdpaTakeover(TorchFunctionMode):
    """Every torch call in the block passes through here, at a microsecond or two each: keep the block small."""

    def __init__(self, attend: Callable[[Call], Tensor | Declined]) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch_attention:
            return self._answer(args, kwargs or {})
        return func(*args, **(kwargs or {}))

    @torch.compiler.disable  # a trace would freeze the policy's decisions
    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        answer = self._attend(sdpa_call(*args, **kwargs))
        return torch_attention(*args, **kwargs) if isinstance(answer, Declined) else answer


def sdpa_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call:
    return Call(*as_autocast_would(query, key, value, attn_mask), scale, is_causal, dropout_p)
