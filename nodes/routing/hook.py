"""Sits in ComfyUI's attention slot for one sampler run, and hands each call to the model call that it belongs to."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .engine import Engine
from .evaluation import Evaluation
from .tally import Tally

KEY = "int8_attention"
SLOT = "optimized_attention_override"
TALLY = "int8_attention_tally"

_unhooked_models: weakref.WeakSet[Any] = weakref.WeakSet()  # tracing these again has already been tried in vain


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

        def override(backend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            if is_dynamo_compiling():  # by another pack than core's, which gives no notice
                return untraced(backend, *args, **kwargs)
            evaluation = current.evaluation
            if evaluation is None:
                tally.add([("outside the model's own call", None)])
            elif (result := evaluation.attend(args, kwargs)) is not None:
                return result
            return backend(*args, **kwargs) if previous is None else previous(backend, *args, **kwargs)

        # A trace would freeze the decisions made here. Keeping out of it costs microseconds, so only when needed.
        untraced = torch.compiler.disable(override)
        wrappers = options.setdefault("wrappers", {}).setdefault("apply_model", {})
        self._compiled = "torch.compile" in wrappers  # TorchCompileModel's
        self._previous, self._override = previous, untraced if self._compiled else override
        options[SLOT] = self._override
        options[TALLY] = tally
        wrappers[KEY] = [self._apply_model]

    def vacate(self, options: dict[str, Any]) -> None:
        """Leaves the slot as it was found for one model call, unless another patch has since wrapped ours."""
        # A compiled model would keep the empty slot for the later calls too.
        if options.get(SLOT) is self._override and not self._compiled:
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
        restore_step_cache = remember_step_cache(options)

        def forward(evaluation: Evaluation) -> Tensor:
            # A second try must start as the first did. A model writes to its options, a UNet empties the
            # ControlNet's lists, and EasyCache would answer the same input with the result that was rejected.
            restore_step_cache()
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

        return self.evaluate(forward_compiled if self._compiled else forward, x, t, options)


def remember_step_cache(options: dict[str, Any]) -> Callable[[], None]:
    """A function that puts EasyCache or LazyCache back in the state that it has now."""
    state = vars(options["easycache"]) if "easycache" in options else {}
    remembered = _copy_entries(state)
    return lambda: state.update(_copy_entries(remembered))


def _copy_entries(state: dict[str, Any]) -> dict[str, Any]:
    return {name: entry.copy() if isinstance(entry, list | dict) else entry for name, entry in state.items()}
