"""Which sampler runs made a latent.

ComfyUI caches each node's output by itself, so the stages behind a latent may come from any earlier prompts, and may
outlive the output of the node that measured them. Runs are therefore kept for the whole process, and filed as that
cache files outputs: under the recipe of their node.
"""

import zlib
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Protocol, TypeVar

import torch
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's nodes.py

Result = TypeVar("Result")


class Observer(Protocol):
    """One execution of a node that measures the samplers after it."""

    node: str | None


@dataclass(eq=False)
class Run(Generic[Result]):
    observer: Observer
    prompt: str | None
    given: int  # the checksums of the latent before and after
    made: int
    result: Result


class History(Generic[Result]):
    """Keeps the runs of the `limit` recipes that were last sampled or asked for. A script's runs have no recipe."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._runs: dict[tuple[str | None, int | None], deque[Run[Result]]] = {}

    def add(self, observer: Observer, given: Any, made: Any, result: Result) -> None:
        context, graph = get_executing_context(), get_progress_state().dynprompt
        node = graph.get_real_node_id(context.node_id) if context and graph.has_node(context.node_id) else None
        key, prompt = (observer.node, _recipes(graph, node)[node]), context and context.prompt_id
        # One node can sample many times, as for tiles.
        runs = self._runs[key] = deque((run for run in self._runs.pop(key, ()) if run.prompt == prompt), self._limit)
        runs.appendleft(Run(observer, prompt, checksum(given), checksum(made), result))
        if len(self._runs) > self._limit:
            del self._runs[next(iter(self._runs))]

    def behind(self, observer: Observer, samples: Any, hidden: Any, name: str) -> list[Run[Result]]:
        """The runs on the way to `samples`, nearest first. It is the input `name` of the node that has `hidden`."""
        graph, wanted = hidden.dynprompt, checksum(samples)
        node = graph and graph.get_real_node_id(graph.get_node(hidden.unique_id)["inputs"][name][0])
        found: list[Run[Result]] = []
        while True:
            upstream = {
                run: source
                for source, recipe in _recipes(graph, node).items()
                for run in self._recall(observer, recipe)
                if run not in found
            }
            # While the latent was handed on unchanged, it tells which way a switch went. After that, only links do.
            maker = next((run for run in upstream if run.made == wanted), None)
            if maker is None:
                return [*found, *upstream] if graph else found
            node, wanted = upstream.pop(maker), maker.given
            found += [maker, *(run for run, source in upstream.items() if graph and source == node)]

    def _recall(self, observer: Observer, recipe: int | None) -> list[Run[Result]]:
        """The observer's own runs first, and then the newest."""
        if (key := (observer.node, recipe)) in self._runs:
            self._runs[key] = self._runs.pop(key)
        return sorted(self._runs.get(key, ()), key=lambda run: run.observer is not observer)


def checksum(samples: Any) -> int:
    """The same for a sampler's result and for the latent made of it, which may be moved, halved or unpacked."""
    parts = samples.unbind() if samples.is_nested else [samples]
    flat = torch.cat([part.detach().to(torch.float16).flatten(1) for part in parts], dim=1)
    return zlib.crc32(flat.cpu().numpy().data)


def _recipes(graph: Any, start: str | None) -> dict[str | None, int | None]:
    """For a node and all that feed it, nearest first, a number that changes when its key in ComfyUI's cache does."""
    if start is None:
        return {None: None}

    @cache
    def recipe(node_id: str) -> int:
        node = graph.get_node(node_id)
        inputs = {name: (recipe(each[0]), each[1]) if is_link(each) else each for name, each in node["inputs"].items()}
        own_id = getattr(NODE_CLASS_MAPPINGS[node["class_type"]], "NOT_IDEMPOTENT", False) and node_id
        return hash(repr((node["class_type"], own_id, node.get("is_changed"), sorted(inputs.items()))))

    nodes = [start]
    for node in nodes:  # grows as it goes
        sources = (link[0] for link in graph.get_node(node)["inputs"].values() if is_link(link))
        nodes += [source for source in dict.fromkeys(sources) if source not in nodes]
    for node in reversed(nodes):  # the farthest first, so that a long chain does not recurse deeply
        recipe(node)
    return {node: recipe(node) for node in nodes}
