"""Takes over the attention calls of one diffusers module. The model keeps its own processors.

Diffusers' default backend and its older processors end in torch's scaled_dot_product_attention, and our own backend
in an operator. Both are caught while the module runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..policy import Call
from ..policy.blocks import has_softmax
from ..policy.takeover import SdpaTakeover
from .offer import OPERATOR, offer
from .patch import Place

_TRACEABLE = torch.__version__ >= "2.8"  # torch's version compares as a number


class Forward:
    """Stands in for one attention module's `forward`. Torch's hooks would leave the takeover on after Ctrl+C.

    It goes beneath diffusers' and accelerate's hooks. Above them, a cached step would look like a lost call, and to
    remove a hook would remove us.
    """

    def __init__(self, module: nn.Module, place: Place) -> None:
        self._module = module
        self._place: Place | None = place
        self._own = type(module).forward  # unbound: a saved method is looked up by name, and would be ours
        innermost = _holders(module, self._own.__get__(module))
        self._inner = None if innermost or "forward" not in vars(module) else module.forward  # someone else's
        for holder, name in innermost or [(module, "forward")]:
            setattr(holder, name, self.run)  # for any other kind of callable, the compiler makes a graph for each block

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not _TRACEABLE and torch.compiler.is_compiling():  # torch would break the graph here, and not say why
            torch._dynamo.graph_break(msg="With INT8 attention, fullgraph=True needs torch 2.8 or later.")
        if self._place is None:
            return self._forward(args, kwargs)
        takeover = _Takeover(self._place)
        with takeover:
            result = self._forward(args, kwargs)
        if not takeover.saw_a_call and has_softmax(self._module):
            processor = type(self._module.processor).__name__
            self._place.denoiser.pass_over(f"{processor} ran on another attention backend", unexpected=True)
        return result

    def remove(self) -> None:
        self._place = None  # beneath a wrapper that we do not know it stays, and only passes calls on
        for holder, name in _holders(self._module, self.run):
            if holder is self._module and name == "forward" and self._inner is None:
                delattr(holder, name)
            else:
                setattr(holder, name, self._inner or self._own.__get__(self._module))

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._inner is None:
            return self._own(self._module, *args, **kwargs)
        return self._inner(*args, **kwargs)


def _holders(module: nn.Module, forward: object) -> list[tuple[object, str]]:
    """Where the module and its hooks keep this `forward`."""
    holders = [module, *getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ())]
    names = ("forward", "original_forward", "_old_forward")
    return [(holder, name) for holder in holders for name in names if vars(holder).get(name) == forward]


class _Takeover(SdpaTakeover):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place
        self.saw_a_call = False

    def take(self, call: Call | str) -> Tensor | None:
        self.saw_a_call = True
        if isinstance(call, str):
            return self._place.denoiser.pass_over(call)
        return offer(self._place, call.q, call.k, call.v, call.mask, call.causal, call.scale, False)[0]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not OPERATOR:
            return super().__torch_function__(func, types, args, kwargs)
        self.saw_a_call = True
        return offer(self._place, *args[1:])
