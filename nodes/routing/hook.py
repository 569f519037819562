"""Sits in ComfyUI's attention slot for one sampler run, and hands each call to the model call that it belongs to."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .blocks import BlockCursor
from .call import Call, make_call
from .engine import Engine, Plan
from .tally import Outcome, Shape, Tally

KEY = "int8_attention"
SLOT = "optimized_attention_override"
KEYWORDS = frozenset(("transformer_options", "_inside_attn_wrapper", "scale", "enable_gqa", "low_precision_attention"))

_unhooked_models: weakref.WeakSet[Any] = weakref.WeakSet()  # tracing these again has already been tried in vain


class Evaluation:
    """One call of the model, on one thread. Subclasses say what happens to the attention calls that could run."""

    def __init__(self, hook: "Hook") -> None:
        self.engine = hook.engine
        self.cursor = BlockCursor(hook.block_numbers)
        self.outcomes: list[Outcome] = []

    def choose(self, plan: Plan, shape: Shape) -> str | None:
        """Why this call is declined, or None to `run` it."""
        raise NotImplementedError

    def run(self, plan: Plan, call: Call) -> Tensor | None:
        """The result as [batch, heads, queries, dim], or None to leave the call to the previous backend."""
        raise NotImplementedError

    def attend(
        self,
        q: Any = None,
        k: Any = None,
        v: Any = None,
        heads: Any = None,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *unknown: Any,
        **keywords: Any,
    ) -> Tensor | None:
        if unknown or heads is None or not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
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
        elif (reason := self.choose(plan, shape)) is None:
            result = self.run(plan, make_call(q, k, v, mask, keywords.get("scale"), shape[4], skip_reshape))
            return result if result is None or skip_output_reshape else result.transpose(1, 2).flatten(2)
        self.outcomes.append((reason, shape))
        return None


class Current(threading.local):
    evaluation: Evaluation | None = None


class Hook:
    """The state of one sampler run. Nothing outlives it, so a seed gives the same image whatever ran before."""

    def __init__(self, engine: Engine, pause_allocations: Callable[[], Any] = contextlib.nullcontext) -> None:
        self.engine = engine
        self.pause_allocations = pause_allocations  # the context for making tensors that outlive a block
        self.tally = Tally()
        self.block_numbers: dict[Any, int] = {}
        self._current = Current()

    def evaluate(self, forward: Callable[..., Tensor], x: Tensor, sigma: Tensor, options: dict[str, Any]) -> Tensor:
        """The model's output. `forward(evaluation)` calls the model, and may be used more than once."""
        raise NotImplementedError

    def install(self, options: dict[str, Any]) -> None:
        """Takes the slot in the run's own copy of `transformer_options`, after every other node has had its turn."""
        previous, current, tally = options.get(SLOT), self._current, self.tally

        # TorchCompileModel would freeze the decisions made here at its first trace.
        @torch.compiler.disable
        def override(backend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            evaluation = current.evaluation
            if evaluation is None:
                tally.add([("outside the model's own call", None)])
            elif (result := evaluation.attend(*args, **kwargs)) is not None:
                return result
            return backend(*args, **kwargs) if previous is None else previous(backend, *args, **kwargs)

        self._previous, self._override = previous, override
        options[SLOT] = override
        options["int8_attention_tally"] = tally
        options.setdefault("wrappers", {}).setdefault("apply_model", {})[KEY] = [self._apply_model]

    def vacate(self, options: dict[str, Any]) -> None:
        """Leaves the slot as it was found for one model call, unless another patch has since wrapped ours."""
        if options.get(SLOT) is self._override:
            del options[SLOT]
            if self._previous is not None:
                options[SLOT] = self._previous

    def _apply_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: dict[str, Any] | None,
        transformer_options: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        options = dict(transformer_options)
        step_cache = vars(options["easycache"]) if "easycache" in options else {}
        cached = _copy_entries(step_cache)

        def forward(evaluation: Evaluation) -> Tensor:
            # A second try must start as the first did. A model writes to its options, a UNet empties the
            # ControlNet's lists, and EasyCache would answer the same input with the result that was rejected.
            step_cache.update(_copy_entries(cached))
            residuals = control and _copy_entries(control)
            outer, self._current.evaluation = self._current.evaluation, evaluation
            try:
                return executor(x, t, c_concat, c_crossattn, residuals, dict(options), *args, **kwargs)
            finally:
                self._current.evaluation = outer

        def forward_compiled(evaluation: Evaluation) -> Tensor:
            output = forward(evaluation)
            if not self.block_numbers and executor.class_obj not in _unhooked_models:
                # TorchCompileModel does not notice the slot, so it replays a graph traced before we took it.
                torch.compiler.reset()
                output = forward(evaluation)
                if not self.block_numbers:
                    _unhooked_models.add(executor.class_obj)
            return output

        compiled = "torch.compile" in options["wrappers"]["apply_model"]
        return self.evaluate(forward_compiled if compiled else forward, x, t, options)


def _copy_entries(state: dict[str, Any]) -> dict[str, Any]:
    return {name: entry.copy() if isinstance(entry, list | dict) else entry for name, entry in state.items()}
