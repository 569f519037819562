"""The node that the switch puts before a sampler."""

from dataclasses import replace
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from ..attention import Int8Attention
from ..sampling.hook import KEY


class Int8Switch(Int8Attention):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return replace(
            super().define_schema(),
            node_id="Int8Switch",
            display_name="INT8 Attention (added by the switch)",
            description='What "Use INT8 Attention in every workflow" adds to a run. In a workflow, use INT8 Attention.',
            is_deprecated=True,  # keeps it out of the node search, on every ComfyUI
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:  # type: ignore[override]
        # Links do not tell all: some packs call any network a MODEL, and some hand a patched model on unseen.
        if not isinstance(model, ModelPatcher) or model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
            return io.NodeOutput(model)
        return super().execute(model, **settings)
