"""Follows one model call through its modules, so that each attention call knows its block."""

import functools
import inspect
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...kernel.policy import EXACT_BACKEND, Call, Declined, Place, Tally
from ...kernel.policy.blocks import ATTENTION, has_softmax, uncompiled
from ...kernel.policy.takeover import SdpaTakeover
from ...kernel.policy.tally import UNSEEN


class Listener(Protocol):
    """Hears the attention calls of a sampler run, and counts each in `tally`."""

    tally: Tally

    def begin(self, sigmas: Tensor) -> Any:
        """Before each model call. It returns that call's `step`, since ComfyUI samples on a thread for each GPU."""

    def attend(self, step: Any, place: Place, call: Call, backend: str) -> Tensor | Declined:
        """`backend` names what runs the call if it is declined."""


class Layer(NamedTuple):
    """A block, or an attention module."""

    module: nn.Module
    name: str
    block: int | None  # None outside the numbered blocks
    kind: str  # the same for the layers that have one place in each block
    methods: list[str]
    backend_holder: Any


def own_backends(network: nn.Module) -> dict[str, Any]:
    """By module name, what holds the backend that a checkpoint or LoRA chose for it, as ComfyUI after 0.33 allows."""
    holders = ((name, m) for name, m in network.named_modules() if type(m).__name__ == "ComfyAttention")
    return {_plain(name).rpartition(".")[0]: holder for name, holder in holders}


class Layers:
    """One network's layers, and what a sampler run has learnt about them."""

    def __init__(self, network: nn.Module, blocks: list[str], compiled: bool) -> None:
        graphs = [module for module in network.modules() if _is_one_graph(module)]
        network = uncompiled(network)
        numbers, holders = {name: number for number, name in enumerate(blocks)}, own_backends(network)
        modules = {_plain(name): module for name, module in network.named_modules()}
        methods = {kind: _forward_methods(kind) for kind in set(map(type, modules.values()))}
        self.all = [
            Layer(
                module,
                name,
                _number(name, numbers),
                re.sub(r"\.\d+", "", name),
                methods[type(module)],
                holders.get(name),
            )
            for name, module in modules.items()
            if name in numbers or name in holders or ATTENTION.search(type(module).__name__)
        ]
        self.in_one_graph = not {layer.module for layer in self.all}.isdisjoint(nn.ModuleList(graphs).modules())
        self.numbered = bool(blocks)
        self.names_backends = any(holder.function for holder in holders.values())
        self.seen: set[str] = set()
        self.unhooked: set[str] = set()  # the kinds that call SDPA without passing ComfyUI's hook
        # The compile nodes have torch ignore the slot, so a block would replay a graph traced before we took it.
        # Torch does notice a module that has a `forward` of its own.
        parts = (child for name in blocks if compiled and name in modules for child in modules[name].children())
        self.marked = [part for part in parts if not isinstance(part, nn.ModuleList)]


class Cursor(SdpaTakeover):
    """Where one model call is."""

    def __init__(self, layers: Layers, listener: Listener, step: Any) -> None:
        super().__init__()
        # The last one entered: what runs beside or ahead of the blocks, such as VACE, shares their numbers.
        self.block: int | None = 0 if layers.numbered else None
        self.layers = layers
        self.listener = listener
        self._step = step
        self._name, self._turn = "", 0
        self._kind = ""
        self._backend_holder: Any = None
        self._taking_over = False
        self._in_hook = False
        self._thread: int | None = None
        self._nesting = _nesting()
        self._calls = 0

    @property
    def own_backend(self) -> Any:
        return getattr(self._backend_holder, "function", None)

    def attend(self, call: Call, backend: str) -> Tensor | Declined:
        self._turn += 1
        return self.listener.attend(self._step, Place(self.block, (self._name, self._turn - 1)), call, backend)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Stands in for the layers' `forward` methods. Torch's hooks miss `forward_pose`, and an interrupt."""
        with _replacing((module, "forward", module.forward) for module in self.layers.marked):
            stand_ins = (self._stand_in(layer, name) for layer in self.layers.all for name in layer.methods)
            self._thread = threading.get_ident()
            try:
                with _replacing(stand_ins):
                    yield
            finally:
                self._thread = None  # a stand-in that another pack has wrapped stays, and only passes calls on

    def through_hook(self, attention: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Runs a call that reached ComfyUI's hook clear of the takeover, which other nodes' code need not meet."""
        outer, self._in_hook = self._in_hook, True
        self._calls += 1
        try:
            # Torch lifts a mode for as long as it handles a function. Another thread has none to lift.
            if self._taking_over and torch.overrides.has_torch_function((attention,)):
                return torch.overrides.handle_torch_function(attention, (), *args, **kwargs)
            return attention(*args, **kwargs)
        finally:
            self._in_hook = outer

    def _stand_in(self, layer: Layer, name: str) -> tuple[nn.Module, str, Any]:
        stand_in: Any = functools.partial(self._enter, layer, name, vars(layer.module).get(name))
        stand_in.__wrapped__ = getattr(layer.module, name)  # for packs that read its signature
        return layer.module, name, stand_in

    @functools.partial(torch.compiler.disable, recursive=False)  # `forward` itself is still compiled
    def _enter(self, layer: Layer, name: str, patched: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up this late, since some packs change a class while the model runs.
        forward = patched or MethodType(getattr(type(layer.module), name), layer.module)
        if threading.get_ident() != self._thread or (self._taking_over and _nesting() != self._nesting):
            return forward(*args, **kwargs)
        if layer.block is not None:
            self.block = layer.block
        outer, layers = (self._kind, self._backend_holder, self._name, self._turn), self.layers
        self._name, self._turn = layer.name, 0
        self._kind, self._backend_holder = layer.kind, layer.backend_holder or self._backend_holder
        # The takeover slows every torch call, so it stays only where a kind's first call showed a need for it.
        may_be_unhooked = layer.kind not in layers.seen or layer.kind in layers.unhooked
        layers.seen.add(layer.kind)
        calls = self._calls
        try:
            if may_be_unhooked and not self._taking_over:
                result = self._take_over(forward, args, kwargs)
            else:
                result = forward(*args, **kwargs)
        finally:
            self._kind, self._backend_holder, self._name, self._turn = outer
        if self._calls == calls:
            self._count_unseen(layer)
        return result

    @torch.compiler.disable
    def _count_unseen(self, layer: Layer) -> None:
        self._calls += 1  # the layers around it are not counted as well
        if has_softmax(layer.module) and _nesting() == self._nesting:
            self.listener.tally.declined(UNSEEN, None, layer.kind)

    @torch.compiler.disable
    def _take_over(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._taking_over = True
        try:
            with self:
                return forward(*args, **kwargs)
        finally:
            self._taking_over = False

    @torch.compiler.disable  # a trace would freeze the policy's decisions
    def take(self, call: Call | str) -> Tensor | None:
        """An SDPA call that passed ComfyUI's hook by."""
        if self._in_hook or _nesting() != self._nesting:
            return None
        self._calls += 1
        self.layers.unhooked.add(self._kind)
        if isinstance(call, str):
            self.listener.tally.declined(call, None, EXACT_BACKEND)
            return None
        answer = self.attend(call, EXACT_BACKEND)
        return None if isinstance(answer, Declined) else answer


def _nesting() -> int:
    """How many model calls this thread is inside. A model without the node gives no other sign that it has begun."""
    return sum(frame.f_code.co_name == "apply_model" for frame, _ in traceback.walk_stack(inspect.currentframe()))


@contextmanager
def _replacing(methods: Iterable[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """Gives modules these methods for a while. It takes back only those that no one has replaced since."""
    replaced = []
    try:
        for module, name, method in methods:
            attributes = vars(module)
            replaced.append((attributes, name, method, attributes.get(name)))
            attributes[name] = method
        yield
    finally:
        for attributes, name, method, found in reversed(replaced):
            if attributes.get(name) is method:
                del attributes[name]
                if found is not None:
                    attributes[name] = found


def _is_one_graph(module: nn.Module) -> bool:
    return getattr(vars(module).get("dynamo_ctx"), "fullgraph", False)


def _plain(name: str) -> str:
    return name.replace("._orig_mod", "")  # a compiled module holds the real one under this name


def _number(name: str, numbers: dict[str, int]) -> int | None:
    while name and name not in numbers:
        name = name.rpartition(".")[0]
    return numbers.get(name)


def _forward_methods(kind: type) -> list[str]:
    names = (name for name in dir(kind) if name.startswith("forward"))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]
