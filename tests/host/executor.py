"""ComfyUI's executor in this process, since a server for each kind of cache is slow to start."""

import json
import uuid

from . import stand_in_nodes


class Executor:
    """Runs prompts as `Server` does. The stand-in nodes are there, and of ComfyUI's extra nodes only the switch."""

    def __init__(self, comfy, monkeypatch, cache):
        import execution
        from comfy_extras.nodes_logic import SwitchNode

        for name, kind in {**stand_in_nodes.NODE_CLASS_MAPPINGS, "Switch": SwitchNode}.items():
            monkeypatch.setitem(comfy.classes, name, kind)
        monkeypatch.setattr(comfy, "last_node_id", None, raising=False)
        sizes = {"lru": 50, "ram": 0, "ram_inactive": 0}
        self._executor = execution.PromptExecutor(comfy, execution.CacheType[cache], sizes)

    def run(self, prompt, wanted=("report",)):
        prompt_id = uuid.uuid4().hex
        self._executor.execute(json.loads(json.dumps(prompt)), prompt_id, {}, list(wanted))
        assert self._executor.success, self._executor.status_messages[-1]
        return prompt_id, self._executor.history_result["outputs"]
