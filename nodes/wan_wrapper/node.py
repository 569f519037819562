"""The INT8 Attention node for the pack's model type."""

from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from torch import nn

from ...kernel.policy import DEFAULT_MAX_ERROR, Policy, Settings, find_blocks
from ...kernel.policy.block_list import BlockList
from ...kernel.policy.effects import Asked
from ..attention import Int8Attention
from ..host import send
from ..limits import read_limits
from ..sampling.summary import Run, summarize
from .run import Steps, WrapperRun
from .views import ModelView

WrapperModel = io.Custom("WANVIDEOMODEL")
# The node's other inputs need the sampler's whole schedule.
SHARED_INPUTS = (
    *("precision", "min_tokens", "engine", "start_percent", "end_percent", "exact_blocks", "max_error"),
    *("sparsity", "sparse_tolerance", "dense_blocks"),
)


@dataclass
class WrapperPatch:
    """ComfyUI caches it with the node's output, so it serves many prompts. It keeps only the latest one's runs."""

    node: str
    settings: Settings
    window: tuple[float, float]
    exact_blocks: BlockList
    dense_blocks: BlockList
    warnings: list[str]
    prompt: str | None = None
    runs: list[Run] = field(default_factory=list)

    def start(self, network: nn.Module) -> WrapperRun:
        context, blocks = get_executing_context(), find_blocks(network)
        if context is None or context.prompt_id != self.prompt:
            self.prompt, self.runs = context and context.prompt_id, []
        exact, dense = self.exact_blocks.resolve(len(blocks)), self.dense_blocks.resolve(len(blocks))
        warnings = self.warnings + self.exact_blocks.warnings(len(blocks)) + self.dense_blocks.warnings(len(blocks))
        policy = Policy(replace(self.settings, exact_blocks=exact, dense_blocks=dense))
        names = {block: blocks[block] for block in exact}
        asked = Asked(self.settings.tolerance)
        self.runs.append(Run(context and context.node_id, 0, None, names, warnings, policy.tally, asked))
        return WrapperRun(network, blocks, Steps(policy, self.window), self.runs[-1], self.show)

    def show(self) -> None:
        send("summary", self.node, {**summarize(self.runs), "status": "done", "replaced_by": None})


class Int8WanVideoWrapper(io.ComfyNode):  # a subclass of the node would inherit the output type that ComfyUI caches
    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = Int8Attention.define_schema()
        shared = {each.id: each for each in schema.inputs}
        model = WrapperModel.Input("model", tooltip="From WanVideo Model Loader, or any node after it.")
        return replace(
            schema,
            node_id="Int8WanVideoWrapper",
            display_name="INT8 Attention (WanVideoWrapper)",
            description="INT8 Attention for the models and samplers of the WanVideoWrapper pack.",
            inputs=[model, *(shared[name] for name in SHARED_INPUTS)],
            outputs=[WrapperModel.Output(display_name="model", tooltip="The model with INT8 attention.")],
        )

    @classmethod
    def validate_inputs(cls, exact_blocks: str | None = None) -> bool | str:
        return Int8Attention.validate_inputs(exact_blocks)

    @classmethod
    def execute(
        cls,
        model: Any,
        precision: str = "fast",
        min_tokens: int = 0,
        engine: str = "auto",
        start_percent: float = 0.0,
        end_percent: float = 1.0,
        exact_blocks: str = "",
        max_error: float = DEFAULT_MAX_ERROR,
        sparsity: str = "off",
        sparse_tolerance: float = 0.0,
        dense_blocks: str = "",
    ) -> io.NodeOutput:
        window = start_percent, end_percent
        exact, dense, tolerance, warnings = read_limits(window, exact_blocks, dense_blocks, sparsity, sparse_tolerance)
        settings = Settings(precision, min_tokens, engine, max_error=max_error, tolerance=tolerance)
        patch = WrapperPatch(cls.hidden.unique_id, settings, window, exact, dense, warnings)
        clone = model.clone()
        clone.model = ModelView.of(clone.model, patch.start)
        return io.NodeOutput(clone)
