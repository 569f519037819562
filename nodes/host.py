"""What every node needs from ComfyUI, in a form that all supported versions accept."""

import sys
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

CATEGORY = "INT8 Attention"


def advanced(widget: Any) -> Any:
    """Folds an input away under "advanced". ComfyUI 0.3.64 refuses the keyword but ignores the attribute."""
    widget.advanced = True
    return widget


def with_lasting_panel(schema: io.Schema) -> io.Schema:
    """Has ComfyUI send a cached node's panel data again. 0.3.64 refuses the keyword but ignores the attribute."""
    schema.has_intermediate_output = True
    return schema


def running_server() -> Any:
    """ComfyUI's server. Scripts that embed ComfyUI have none."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def send(panel: str, node_id: str | None, payload: dict[str, Any]) -> None:
    """Sends live data to a node's panel."""
    server = running_server()
    if server is None:
        return
    context = get_executing_context()
    origin = {"prompt_id": context and context.prompt_id, "source": context and context.node_id}
    message = {"node": node_id, **origin, **payload}
    server.send_sync(f"int8_attention.{panel}", message, server.client_id)
