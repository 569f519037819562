"""The kernel as one of ComfyUI's attention functions, for other packs to look up by name."""

from typing import Any

import torch
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor

from ...kernel.policy import Policy, Settings, Site
from .forms import Request, read_call

NAME = "int8"
# Outside a sampler run there are no steps or blocks for the guard to go by.
_policy = Policy(Settings(max_error=0))


@comfy_attention.wrap_attn
@torch.compiler.disable
def attention_int8(*args: Any, **kwargs: Any) -> Tensor:
    """INT8 wherever it can run and is faster, and PyTorch's attention elsewhere."""
    request = read_call(*args, **kwargs)
    if isinstance(request, Request) and isinstance(result := _policy.attend(Site(), request.call), Tensor):
        return request.deliver(result)
    return comfy_attention.attention_pytorch(*args, **kwargs)


def register_backend() -> None:
    if comfy_attention.get_attention_function(NAME, None) is None:
        comfy_attention.register_attention_function(NAME, attention_int8)
