"""Which samplers the switch serves, and why it leaves the others."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .graph import Graph, Link, may_hold_model

OWN_NODES = {"Int8Attention", "Int8WanVideoWrapper"}
MEASURING = {"Int8Compare", "Int8Calibrate", "Int8CalibrationResult"}
OUT_OF_REACH = "its model does not arrive over a MODEL link, where the switch could reach it"


@dataclass
class Plan:
    links: list[Link] = field(default_factory=list)  # each gets INT8 Attention
    served: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # the reason, by sampler


def plan(prompt: dict[str, Any], workflow: dict[str, Any] | None = None) -> Plan:
    """`workflow` is the editor's form of the prompt, which also has the nodes that are bypassed or muted."""
    graph, made = Graph(prompt), Plan()
    say = WorkflowsSay(graph, workflow or {})
    for sampler in filter(graph.is_sampler, prompt):
        reasons = {link: say.against(link) for link in graph.model_links(sampler)}
        if free := [link for link, reason in reasons.items() if not reason]:
            made.links += [link for link in free if link not in made.links]
            made.served.append(sampler)
        elif reasons:
            made.left[sampler] = next(iter(reasons.values()))
        elif "Sampler" in graph.types[sampler]:
            made.left[sampler] = OUT_OF_REACH
    return made


class WorkflowsSay:
    """Where a workflow has itself decided what attention runs."""

    def __init__(self, graph: Graph, workflow: dict[str, Any]) -> None:
        self._graph = graph
        subgraphs = {each["id"]: each for each in (workflow.get("definitions") or {}).get("subgraphs", [])}
        self._switched_off = [node for node in _own_nodes(workflow, subgraphs) if node not in graph.types]
        own = [node for node, class_type in graph.types.items() if class_type in OWN_NODES]
        self._loaders = {node: graph.loaders(graph.upstream(node, may_hold_model)) for node in own}
        self._measured = {node: by for by in filter(self._measures, graph.types) for node in graph.upstream(by)}

    def against(self, link: Link) -> str:
        """Why the model on this link stays as it is, if it must."""
        lineage = self._graph.upstream(link.source, may_hold_model)
        for node in lineage:
            if node in self._loaders:
                return f"it has its own INT8 Attention (#{node})"
            if self._graph.types[node] == "Int8CalibrateModel":
                return f"it is being calibrated (#{node})"
        if self._switched_off:
            return f"the workflow's own INT8 Attention (#{self._switched_off[0]}) is bypassed or muted"
        if link.node in self._measured:
            return f"it is part of a comparison or a calibration (#{self._measured[link.node]})"
        for node, loaders in self._loaders.items():
            if loaders & self._graph.loaders(lineage):
                return f"the workflow gives the same model INT8 Attention elsewhere (#{node}), and not here"
        return ""

    def _measures(self, node: str) -> bool:
        if self._graph.types[node] == "Int8TimingReport":
            return any(name.startswith("baseline") for name in self._graph.inputs[node])
        return self._graph.types[node] in MEASURING


def _own_nodes(workflow: dict[str, Any], subgraphs: dict[str, Any], path: str = "") -> Iterator[str]:
    """The ids that the workflow's INT8 Attention nodes have in a prompt, such as "8:2" inside a subgraph."""
    for node in workflow.get("nodes", []):
        if node.get("type") in OWN_NODES:
            yield f"{path}{node['id']}"
        elif node.get("type") in subgraphs:
            yield from _own_nodes(subgraphs[node["type"]], subgraphs, f"{path}{node['id']}:")
