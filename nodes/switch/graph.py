"""A queued prompt as a graph: its samplers, and the links that bring them their models."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.validation import validate_node_input

from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's nodes.py

MODELS = {"MODEL", "WANVIDEOMODEL"}
WILDCARDS = {"*", "COMFY_MATCHTYPE_V3"}
RESULTS = {"LATENT", "IMAGE", "AUDIO", "VIDEO"}
# Any other type may hold a model, as guiders and other packs' pipes do.
HOLD_NO_MODEL = RESULTS | {
    *("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "MASK", "CONDITIONING", "SIGMAS", "SAMPLER", "NOISE"),
    *("CLIP", "VAE", "CONTROL_NET", "INT8_TIMING", "INT8_CALIBRATION", "INT8_SCHEDULE"),
}
SAMPLING_INPUTS = {"guider", "sampler", "sampler_name", "scheduler", "steps", "cfg", "denoise"}
TRAINS = re.compile(r"Train|(?<![A-Za-z])train")


@dataclass(frozen=True)
class Link:
    source: str
    slot: int
    node: str
    name: str
    type: str


class Graph:
    """Raises ValueError for a prompt that names a node or an output that does not exist."""

    def __init__(self, prompt: dict[str, Any]) -> None:
        self.types: dict[str, str] = {node: body["class_type"] for node, body in prompt.items()}
        for node, class_type in self.types.items():
            if class_type not in NODE_CLASS_MAPPINGS:
                raise ValueError(f"node #{node} is a {class_type}, which is not installed")
        self.inputs: dict[str, dict[str, Any]] = {node: body["inputs"] for node, body in prompt.items()}
        self._links: dict[str, list[Link]] = {}

    def is_sampler(self, node: str) -> bool:
        """Goes by what the node takes and gives, so that it holds for any pack."""
        class_type, outputs = self.types[node], set(self._outputs(node))
        category = getattr(NODE_CLASS_MAPPINGS[class_type], "CATEGORY", "")
        if not outputs & RESULTS or class_type.startswith(("Int8", "AddNoise")):
            return False
        if TRAINS.search(f"{class_type} {category}"):
            return False
        if "Sampler" in class_type or SAMPLING_INPUTS & self.inputs[node].keys():
            return True
        return not outputs & MODELS and any(link.type in MODELS for link in self.links(node))

    def model_links(self, sampler: str) -> list[Link]:
        """The last links on which the sampler's models travel alone: into the sampler, a guider or a pipe."""

        def takes_model(node: str) -> bool:
            return any(link.type in MODELS for link in self.links(node))

        holders = self.upstream(sampler, lambda link: may_hold_model(link) and not takes_model(link.node))
        links = [link for node in holders for link in self.links(node) if link.type in MODELS]
        return [link for link in links if link.name != "model_negative"]  # it gets the main model's attention

    def loaders(self, nodes: list[str]) -> set[str]:
        """A name for each model that these nodes load. Two loaders of one file give the same name."""
        return {
            json.dumps([self.types[node], self.inputs[node]], sort_keys=True)
            for node in nodes
            if MODELS & set(self._outputs(node)) and not any(link.type in MODELS for link in self.links(node))
        }

    def upstream(self, start: str, follows: Callable[[Link], bool] = lambda _: True) -> list[str]:
        """The node and those that feed it, nearest first."""
        found = [start]
        for node in found:  # grows as it goes
            found += dict.fromkeys(
                link.source for link in filter(follows, self.links(node)) if link.source not in found
            )
        return found

    def links(self, node: str) -> list[Link]:
        if node not in self._links:
            declared = NODE_CLASS_MAPPINGS[self.types[node]].INPUT_TYPES()
            wanted = {**declared.get("required", {}), **declared.get("optional", {})}
            self._links[node] = [
                self._link(value[0], value[1], node, name, _name(wanted.get(name, "*")[0]))
                for name, value in self.inputs[node].items()
                if is_link(value)
            ]
        return self._links[node]

    def _link(self, source: str, slot: int, node: str, name: str, wanted: str) -> Link:
        try:
            given = _name(NODE_CLASS_MAPPINGS[self.types[source]].RETURN_TYPES[slot])
        except (KeyError, IndexError):
            raise ValueError(f"the input {name} of node #{node} comes from an output that does not exist") from None
        if given in MODELS and not validate_node_input(given, wanted):
            given = wanted = "*"  # ComfyUI refuses this link, and must find it as it was made
        return Link(source, slot, node, name, wanted if given in WILDCARDS else given)

    def _outputs(self, node: str) -> list[str]:
        return [_name(output) for output in NODE_CLASS_MAPPINGS[self.types[node]].RETURN_TYPES]


def may_hold_model(link: Link) -> bool:
    return link.type not in HOLD_NO_MODEL


def _name(declared: Any) -> str:
    # Some packs' types are strings that claim to equal every other.
    return str(declared) if isinstance(declared, str) else "COMBO"
