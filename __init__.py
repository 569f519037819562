"""INT8 Attention: a ComfyUI node pack, and the kernel under it."""

from typing import Any

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    # Imported late, so that the kernel can be used without ComfyUI.
    from .nodes.extension import Int8AttentionExtension

    return Int8AttentionExtension()
