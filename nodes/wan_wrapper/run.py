"""One run of the pack's sampler, of which only the model calls can be seen."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernel.policy import Call, Declined, Place, Policy, Site
from ..sampling.hook import ONE_GRAPH
from ..sampling.layers import Cursor, Layers
from ..sampling.summary import Run
from .calls import bringing_calls, has_attention_function

RADIAL = "radial attention computes self-attention itself. Choose another attention_mode, and try sparsity."
UNKNOWN = "this model, or this version of WanVideoWrapper, calls attention in a way that the node does not know."
SHIFT = 5  # the pack's default
FIRST_WIDTH = 0.25  # wide steps get a tight tolerance, so a step of unknown width counts as one of four


class Steps:
    """The cursor's listener. It is told neither the schedule nor the seed, so it places steps as they come."""

    def __init__(self, policy: Policy, window: tuple[float, float]) -> None:
        self.tally = policy.tally
        self.count = 0
        self._policy = policy
        self._window = window
        self._number: int | None = None  # the sampler's own, which starts again in each of its loops
        self._position = 1.0
        self._site = Site()

    def site(self, arguments: dict[str, Any]) -> Site:
        """From a model call's keywords. A pass ahead of sampling has none of these, and is a step of its own."""
        number = arguments.get("current_step", -1)
        if number != self._number:
            start, end = self._window
            in_window = start <= arguments.get("current_step_percentage", 0.0) < end
            self._site = Site(None, self.count, in_window, span=self._span(arguments.get("t")))
            self._number = number
            self.count += 1
        return self._site

    def attend(self, step: Site, place: Place, call: Call, backend: str) -> Tensor | Declined:
        return self._policy.attend(step._replace(block=place.block, layer=place.layer), call, backend)

    def _span(self, timestep: Tensor | None) -> tuple[float, float]:
        """By the noise level, since a second sampler counts its steps from 0 too. As wide as the step before."""
        sigma = 1.0 if timestep is None else min(max(float(timestep.max()) / 1000, 0.0), 1.0)
        position = 1 - sigma / (SHIFT - (SHIFT - 1) * sigma)
        width = position - self._position if position > self._position else FIRST_WIDTH
        self._position = 1.0 if timestep is None else position
        end = min(position + width, 1.0)
        return max(end - width, 0.0), end


class WrapperRun:
    def __init__(self, network: nn.Module, blocks: list[str], steps: Steps, run: Run, show: Callable[[], None]) -> None:
        self._network = network
        self._layers = Layers(network, blocks, compiled=False)
        self._steps: Any = steps  # it needs no `begin`, which only ComfyUI's hook calls
        self._run = run
        self._show = torch.compiler.disable(show)

    @functools.partial(torch.compiler.disable, recursive=False)
    def call_model(self, *args: Any, **kwargs: Any) -> Any:
        cursor = self._cursor(kwargs)
        if cursor is None:
            result = self._network(*args, **kwargs)
        else:
            with cursor.following(), bringing_calls(self._network, cursor):
                result = self._network(*args, **kwargs)
        self._show()  # any call may be the last
        return result

    def end(self) -> None:
        self._run.log()

    @torch.compiler.disable
    def _cursor(self, arguments: dict[str, Any]) -> Cursor | None:
        site = self._steps.site(arguments)
        self._run.steps = self._steps.count
        override = (arguments.get("transformer_options") or {}).get("attention_mode_override") or {}
        if self._layers.in_one_graph:
            self._run.obstacle = ONE_GRAPH
        elif not (has_attention_function(self._network) and hasattr(self._network, "attention_mode")):
            self._run.obstacle = UNKNOWN
        elif "radial" in f"{self._network.attention_mode} {override.get('mode')}":
            self._run.obstacle = RADIAL
        return None if self._run.obstacle else Cursor(self._layers, self._steps, site)
