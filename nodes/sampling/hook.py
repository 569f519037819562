"""Sits beneath whatever holds ComfyUI's attention slot, for one model call at a time."""

import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules import attention as comfy_attention
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...kernel.policy import Declined
from .forms import Unknown, read_call
from .layers import Cursor, Layers, Listener
from .neighbours import backend_name, is_backend, patch_name, with_backends_replaced

KEY = "int8_attention"
SLOT = "optimized_attention_override"
TALLY = "int8_attention_tally"
TAKEN = "taken by another node"
TRAINING = "training needs gradients, which INT8 attention does not give."
ONE_GRAPH = "the model is compiled as one graph, which leaves it no room. Turn fullgraph off."

Backend = Callable[..., Tensor]


class Hook:
    """Brings the attention calls of one sampler run to a listener."""

    def __init__(self, blocks: list[str], listener: Listener) -> None:
        self.obstacle: str | None = None  # why it stood aside
        self.replaced_backends: set[str] = set()  # of those that the checkpoint chose
        self._blocks = blocks
        self._listener = listener
        self._layers: dict[Any, Layers] = {}  # each GPU has a model of its own

    def install(self, guider: Any) -> str | None:
        """Joins the run through the guider's own copy of the options, or says why it cannot."""
        if getattr(comfy.model_management, "in_training", False):
            self.obstacle = TRAINING
        elif guider.model_options.get("torch_compile_kwargs", {}).get("fullgraph"):
            self.obstacle = ONE_GRAPH
        else:
            options = guider.model_options["transformer_options"]
            # Plain functions, since some packs copy the options deeply.
            options[TALLY] = lambda: self._listener.tally
            wrappers = options.setdefault("wrappers", {}).setdefault(WrappersMP.APPLY_MODEL, {})
            # The last key is the innermost wrapper: by then every other node and the conditioning have had their turn.
            wrappers[KEY] = [lambda *args, **kwargs: self._apply_model(*args, **kwargs)]
        return self.obstacle

    def _apply_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: Any,
        transformer_options: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        model = executor.class_obj
        if model not in self._layers:  # not sooner, since LoRAs choose backends while the model loads
            compiled = "torch.compile" in transformer_options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
            self._layers[model] = Layers(model.diffusion_model, self._blocks, compiled)
        if self._layers[model].in_one_graph:  # by a pack that leaves no word of it in the options
            self.obstacle = ONE_GRAPH
            return executor(x, t, c_concat, c_crossattn, control, transformer_options, *args, **kwargs)
        cursor = Cursor(self._layers[model], self._listener, self._listener.begin(t))
        override = Slot(transformer_options.get(SLOT), cursor, self.replaced_backends).override()
        options = {**transformer_options, SLOT: override}
        with cursor.following():
            return executor(x, t, c_concat, c_crossattn, control, options, *args, **kwargs)


class Slot:
    """The attention calls of one model call. `found` is what held the slot, if anything."""

    def __init__(self, found: Any, cursor: Cursor, replaced_backends: set[str]) -> None:
        self.cursor = cursor
        self._found = found
        self._patch = None
        if found is not None and not is_backend(found):
            self._patch = with_backends_replaced(found, lambda choice: functools.partial(self._instead_of, choice))
        self._tally = cursor.listener.tally
        self._replaced_backends = replaced_backends
        self._requests = 0

    def override(self) -> Any:
        """What goes in the slot. Like the stock route, it takes containers only if a backend can free them early."""
        override = self._entry(self._on_tensors)
        stock = comfy_attention.optimized_attention if self._found is None else self._found
        if getattr(stock, "container_function", None) or (self._found is None and self.cursor.layers.names_backends):
            override.container_function = self._entry(self._on_containers)
        return override

    def _entry(self, method: Callable[..., Tensor]) -> Any:
        # A trace would freeze the policy's decisions.
        return torch.compiler.disable(lambda *args, **kwargs: self.cursor.through_hook(method, args, kwargs))

    def _on_tensors(self, func: Backend, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._patch is not None:
            beneath = functools.wraps(func)(lambda *args, **kwargs: self._beneath(func, func, args, kwargs))
            return self._leave_to(self._found, functools.partial(self._patch, beneath), args, kwargs)
        if self._found is not None:
            return self._instead_of(self._found, func, *args, **kwargs)
        return self._beneath(func, self.cursor.own_backend or func, args, kwargs)

    def _on_containers(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._patch is not None:
            return self._leave_to(self._found, self._patch.container_function, args, kwargs)
        if self._found is not None:
            return self._offer(self._found, self._found.container_function, args, kwargs)
        stock = self.cursor.own_backend or comfy_attention.optimized_attention
        return self._offer(stock, stock, args, kwargs)

    def _instead_of(self, choice: Any, func: Backend, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._offer(choice, functools.partial(choice, func), args, kwargs)

    def _beneath(self, func: Backend, stock: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """`func` is what the model called, which a pack may have swapped for a function with an effect."""
        if is_backend(func):
            return self._offer(stock, stock, args, kwargs)
        return self._leave_to(func, func, args, kwargs)

    def _leave_to(self, owner: Any, run: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Another node has the call. It counts as that node's unless the node asks us for attention."""
        self._requests += 1
        shape, requests = read_call(*args, **kwargs).shape, self._requests
        result = run(*args, **kwargs)
        if self._requests == requests:
            self._tally.declined(TAKEN, shape, patch_name(owner))
        return result

    def _offer(self, owner: Any, stock: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self._requests += 1
        request, name = read_call(*args, **kwargs), backend_name(owner)
        if isinstance(request, Unknown):
            self._tally.declined(request.reason, request.shape, name)
            return stock(*args, **kwargs)
        answer = self.cursor.attend(request.call, name)
        if isinstance(answer, Declined) and not answer.exact:
            del request  # its views would keep Q, K and V alive in a backend that frees them early
            return stock(*args, **kwargs)
        if owner is self.cursor.own_backend:
            self._replaced_backends.add(name)
        if isinstance(answer, Declined):
            return comfy_attention.attention_pytorch(*args, **{**kwargs, "_inside_attn_wrapper": True})
        return request.deliver(answer)
