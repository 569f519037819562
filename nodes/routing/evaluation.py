"""The attention calls of one model call: which could run in INT8 at all, and what became of each."""

from typing import Any

import torch
from torch import Tensor

from .blocks import BlockCursor
from .call import Call, make_call
from .engine import SIZE_REFUSALS, Engine, Plan
from .tally import Outcome, Shape

KEYWORDS = frozenset(("transformer_options", "_inside_attn_wrapper", "scale", "enable_gqa", "low_precision_attention"))


class Evaluation:
    """One call of the model, on one thread. Subclasses say what happens to the attention calls that could run."""

    def __init__(self, engine: Engine, block_numbers: dict[Any, int], precision: str) -> None:
        """`precision` is the cheapest that may be used: a call that it does not suit is declined."""
        self.engine = engine
        self.cursor = BlockCursor(block_numbers)
        self.outcomes: list[Outcome] = []
        self._precision = precision
        self._too_small: dict[tuple, Outcome] = {}

    def choose(self, plan: Plan, shape: Shape) -> str | None:
        """Why this call is declined, or None to `run` it."""
        return None

    def run(self, plan: Plan, call: Call) -> Tensor | None:
        """The result as [batch, heads, queries, dim], or None to leave the call to the previous backend."""
        raise NotImplementedError

    def attend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call as it reached ComfyUI's hook, or None if it is declined."""
        try:
            sizes = (args[0].shape, args[1].shape, args[3] if len(args) > 3 else kwargs["heads"])
        except (AttributeError, LookupError):
            self.outcomes.append(("unknown form of call", None))
            return None
        # Small calls wait for the host rather than the GPU, so their sizes alone turn them away the second time.
        if outcome := self._too_small.get(sizes):
            self.cursor.advance(kwargs.get("transformer_options") or {}, outcome[1])
            self.outcomes.append(outcome)
            return None
        return self._examine(sizes, *args, **kwargs)

    def _examine(
        self,
        sizes: tuple,
        /,
        q: Tensor,
        k: Tensor,
        v: Any,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *unknown: Any,
        **keywords: Any,
    ) -> Tensor | None:
        if unknown or not isinstance(v, Tensor):
            self.outcomes.append(("unknown form of call", None))
            return None
        plan = self.engine.plan(q, k, v, heads, mask, skip_reshape, keywords.get("enable_gqa", False))
        shape = plan.shape
        self.cursor.advance(keywords.get("transformer_options") or {}, shape)
        reason: str | None
        if shape is None:
            reason = "unknown tensor layout"
        elif attn_precision is torch.float32 or not keywords.get("low_precision_attention", True):
            reason = "the model asks for exact attention"
        elif torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (q, k, v, mask)):
            reason = "gradients are needed"
        elif not KEYWORDS.issuperset(keywords):
            # It may change what attention means, and ignoring it would give a wrong image without a word.
            reason = f"unknown argument {min(keywords.keys() - KEYWORDS)}"
        elif reason := plan.refusals[self._precision]:
            if reason in SIZE_REFUSALS and mask is None:  # a mask may be what made it slower
                self._too_small[sizes] = (reason, shape)
        elif (reason := self.choose(plan, shape)) is None:
            result = self.run(plan, make_call(q, k, v, mask, keywords.get("scale"), shape[4], skip_reshape))
            return result if result is None or skip_output_reshape else result.transpose(1, 2).flatten(2)
        self.outcomes.append((reason, shape))
        return None
