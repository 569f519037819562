"""The other attention kernels, each behind the benchmark's one call form."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .contenders import Attention, Contender, Unsupported, describe


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _sdpa_backend(backend: SDPBackend, name: str) -> Contender:
    return Contender(name, "dense", _sdpa, context=functools.partial(sdpa_kernel, backend))


def _flash_attention_3(name: str) -> Contender:
    try:
        from fa3_fwd_interface import flash_attn_func
    except ImportError:
        from flash_attn_interface import flash_attn_func
    if torch.cuda.get_device_capability()[0] != 9:
        # On other cards it can end the process instead of raising.
        raise Unsupported("it needs a Hopper card")

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        output = flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal)
        return (output[0] if isinstance(output, tuple) else output).transpose(1, 2)

    return Contender(name, "dense", attention)


def _kitchen(name: str) -> Contender:
    from comfy_kitchen import int8_attention, int8_attention_is_available

    if not int8_attention_is_available():
        raise Unsupported("comfy-kitchen has no INT8 attention for this card")

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if causal:
            raise Unsupported("it has no causal mode")
        return int8_attention(q, k, v)

    return Contender(name, "dense", attention)


def kitchen_sol(name: str, **options: float) -> Contender:
    from comfy_kitchen import sol_attn, sol_attn_is_available

    available = functools.cache(sol_attn_is_available)

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if causal or q.shape != k.shape:
            raise Unsupported("it takes non-causal self-attention only")
        if not available(q.device, q.shape[3]):
            raise Unsupported("it is not built for this card and head dim")
        return sol_attn(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)

    return Contender(name, "approximate", attention)


def _sage(name: str) -> Contender:
    from sageattention import sageattn

    return Contender(name, "dense", lambda q, k, v, causal: sageattn(q, k, v, is_causal=causal))


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = q @ k.transpose(2, 3) * q.shape[3] ** -0.5
    if causal:
        hidden = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(dim=3) @ v


def _compiled(name: str) -> Contender:
    @functools.lru_cache(maxsize=1)
    def compile_for(shape: torch.Size, keys: int, dtype: torch.dtype, causal: bool) -> Attention:
        if 3 * dtype.itemsize * shape[:3].numel() * keys > torch.cuda.mem_get_info()[0]:
            raise Unsupported("the score matrix does not fit in memory")
        # Without a reset, torch stops compiling a function after its first few shapes.
        torch.compiler.reset()
        return torch.compile(_plain_attention, fullgraph=True, dynamic=False)

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return compile_for(q.shape, k.shape[2], q.dtype, causal)(q, k, v, causal)

    return Contender(name, "dense", attention, setup_seconds=20.0)


SDPA = Contender("sdpa", "dense", _sdpa)

PEERS: dict[str, Callable[[str], Contender]] = {
    "sdpa-flash2": functools.partial(_sdpa_backend, SDPBackend.FLASH_ATTENTION),
    "sdpa-cudnn": functools.partial(_sdpa_backend, SDPBackend.CUDNN_ATTENTION),
    "sdpa-efficient": functools.partial(_sdpa_backend, SDPBackend.EFFICIENT_ATTENTION),
    "flash3": _flash_attention_3,
    "kitchen": _kitchen,
    "kitchen-sol": kitchen_sol,
    "sage": _sage,
    "torch-compile": _compiled,
}


def load(
    names: Iterable[str], known: dict[str, Callable[[str], Contender]] = PEERS
) -> tuple[list[Contender], dict[str, str]]:
    """Those of the named peers that load on the current card, and the reason for each that does not."""
    found, absent = [], {}
    for name in dict.fromkeys(names):
        try:
            found.append(known[name](name))
        except Exception as error:  # A binary built for another torch fails in many ways.
            # A missing name comes with its module's path, and results are meant to be shared.
            absent[name] = describe(error).removesuffix(f" ({getattr(error, 'path', '')})")
    return found, absent
