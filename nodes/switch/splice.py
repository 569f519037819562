"""A prompt that runs with the switch's nodes in it, and is written down without them."""

from typing import Any

from .graph import Link

PREFIX = "int8_switch_"
NODE_FOR = {"MODEL": "Int8Switch", "WANVIDEOMODEL": "Int8WanVideoWrapper"}


class SplicedPrompt(dict[str, Any]):
    """ComfyUI has one prompt for two uses. It validates, caches and runs it by key, and so meets the added nodes.

    Pictures, videos and the history get it through `json` or `deepcopy`, which ask for `items`, and those are as they
    were queued. What was saved therefore opens without this pack, and follows the switch anew when it is queued again.
    """

    def __init__(self, prompt: dict[str, Any], links: list[Link], settings: dict[str, Any]) -> None:
        super().__init__(prompt)
        self._links = links
        for link in links:
            added, body = _added_id(link), self[link.node]
            self[added] = {"class_type": NODE_FOR[link.type], "inputs": {"model": [link.source, link.slot], **settings}}
            self[link.node] = {**body, "inputs": {**body["inputs"], link.name: [added, 0]}}

    def items(self) -> Any:
        queued = dict(super().items())
        for link in self._links:
            queued.pop(_added_id(link), None)
            body = queued[link.node]
            queued[link.node] = {**body, "inputs": {**body["inputs"], link.name: [link.source, link.slot]}}
        return queued.items()

    def values(self) -> Any:
        return dict(self.items()).values()


def _added_id(link: Link) -> str:
    """The same in every prompt, so that ComfyUI's cache keeps working. Samplers of one model share the node."""
    return f"{PREFIX}{link.source}_{link.slot}"
