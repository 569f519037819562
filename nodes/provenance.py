"""What the prompt's links say about where a latent came from."""

from collections.abc import Iterator
from typing import Any

from comfy_execution.graph_utils import is_link

from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's nodes.py

# Links that may be made with a model's help, but do not carry the model on.
PRODUCTS = ("LATENT", "IMAGE", "MASK", "SIGMAS", "CONDITIONING", "INT8_TIMING", "INT8_CALIBRATION", "INT8_SCHEDULE")


def upstream(hidden: Any, name: str, patch: str | None) -> dict[str, bool]:
    """The ids of the nodes that feed one input, nearest first, and whether each gets the model of the node `patch`.

    A script that calls the node has no graph, and gets nothing.
    """
    graph = hidden.dynprompt
    if graph is None:
        return {}
    start = graph.get_node(hidden.unique_id)["inputs"][name][0]
    return {node: node != patch and patch in _ancestors(graph, node, PRODUCTS) for node in _ancestors(graph, start)}


def _ancestors(graph: Any, start: str, skipped: tuple[str, ...] = ()) -> list[str]:
    found = [start]
    for node in found:  # grows as it goes
        for source, kind in _links(graph, node):
            if kind not in skipped and source not in found:
                found.append(source)
    return found


def _links(graph: Any, node: str) -> Iterator[tuple[str, str]]:
    for source, slot in filter(is_link, graph.get_node(node)["inputs"].values()):
        kinds = NODE_CLASS_MAPPINGS[graph.get_node(source)["class_type"]].RETURN_TYPES
        yield source, str(kinds[slot]) if slot < len(kinds) else ""
