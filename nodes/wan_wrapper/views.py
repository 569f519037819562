"""Joins a sampler that offers no hook, through the model that it is given.

Every clone of a model shares one network, so nothing may be set on it. A view has all of a module's attributes, in the
very same dictionary, and differs only in its class. Only the samplers that get the view therefore meet it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn


class SamplerRun(Protocol):
    def call_model(self, *args: Any, **kwargs: Any) -> Any: ...

    def end(self) -> None: ...


Start = Callable[[nn.Module], SamplerRun]


class View(nn.Module):
    __slots__ = ("int8_original", "int8_run", "int8_start")
    int8_original: nn.Module
    int8_start: Start
    int8_run: SamplerRun | None

    @classmethod
    def of(cls, module: nn.Module, start: Start) -> "View":
        original = module.int8_original if isinstance(module, View) else module
        bases: Any = (cls, type(original))
        view: View = object.__new__(_subclass(bases))
        values = {"__dict__": vars(original), "int8_original": original, "int8_start": start, "int8_run": None}
        for name, value in values.items():
            object.__setattr__(view, name, value)
        return view


class ModelView(View):
    @property
    def diffusion_model(self) -> View:
        """A sampler asks once, and holds the answer until it returns. That is the only sign of a run's two ends."""
        return NetworkView.of(self.int8_original.get_submodule("diffusion_model"), self.int8_start)


class NetworkView(View):
    @functools.partial(torch.compiler.disable, recursive=False)  # the network itself is still compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._int8_begun().call_model(*args, **kwargs)

    @torch.compiler.disable
    def _int8_begun(self) -> SamplerRun:
        if self.int8_run is None:
            self.int8_run = self.int8_start(self.int8_original)
            weakref.finalize(self, self.int8_run.end)
        return self.int8_run


@functools.cache
def _subclass(bases: tuple[type, type]) -> Any:
    return type(bases[-1].__name__, bases, {})
