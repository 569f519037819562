"""Takes over torch's scaled_dot_product_attention in one thread, for as long as a `with` block lasts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..calls.sdpa import SDPA_OPERATOR, as_autocast_would, torch_attention, why_torch_only
from .call import Call


class SdpaTakeover(TorchFunctionMode):
    """Every torch call in the block passes through here, at a microsecond or two each. A compiler can trace it."""

    def take(self, call: Call | str) -> Tensor | None:
        """Gets a call, or the reason that only torch can answer it. None leaves the call to torch."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is SDPA_OPERATOR:  # our own function, which a program has put in torch's place
            func, kwargs = torch_attention, {"is_causal": args[4], "scale": args[5], "enable_gqa": args[6]}
            args = args[:4]
        if func is torch_attention and (result := self.take(read_sdpa(*args, **kwargs))) is not None:
            return result
        if func is Tensor.unflatten:  # torch 2.11 cannot trace that method from here
            func = torch.unflatten
        return func(*args, **kwargs)


def read_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call | str:
    reason = why_torch_only(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    return reason or Call(*as_autocast_would(query, key, value, attn_mask), scale, is_causal)
