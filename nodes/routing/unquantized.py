"""The attention that the guard compares with and falls back on, through the backend of torch that suits each."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from ... import kernel
from .call import Call

KEY_TILE = 128
MIN_KEYS_TO_SPLIT = 2048


def unquantized(call: Call) -> Tensor:
    """Attention for a few rows. A GPU keeps to 16 bits: fp32 copies of K and V would cost more than the call itself."""
    q, k, v, mask, scale = call
    if not q.is_cuda or (mask is not None and mask.dtype not in (torch.bool, q.dtype)):
        return kernel.exact_attention(q, k, v, mask, scale=scale).to(q.dtype)
    if q.shape[3] % 8 == 0 and can_use_flash_attention(_params(call)):
        # Of SDPA's backends only this one spreads a few rows over the whole card, by splitting the keys.
        # Choosing it through sdpa_kernel would change the setting for the other GPUs' threads too.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
    if parts := _part_count(call):
        items = [_by_parts(*item, scale, parts) for item in zip(q, k, v, strict=True)]
        return torch.cat(items) if len(items) > 1 else items[0]
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] != q.shape[1])


def is_plain(call: Call) -> bool:
    """Whether the memory-efficient backend, which every CUDA build of torch has, takes the call as it is."""
    if not call.q.is_cuda or torch.version.hip or call.mask is not None or call.k.shape[1] != call.q.shape[1]:
        return False
    return can_use_efficient_attention(_params(call))


def unquantized_if(needed: Tensor, call: Call) -> Iterator[Tensor]:
    """Each batch item of a plain call. Where the device finds `needed` false, it leaves them uninitialized."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    ends = torch.arange(2, dtype=torch.int32, device=call.q.device)
    # The backend reads sequence lengths from device memory, and with no queries all its blocks return at once.
    lengths = (ends * queries * needed, ends * keys, queries, keys)
    for item in zip(*(t.transpose(1, 2).split(1) for t in (call.q, call.k, call.v)), strict=True):
        result = torch.ops.aten._efficient_attention_forward(*item, None, *lengths, 0.0, 0, scale=call.scale)[0]
        yield result[0].transpose(0, 1)


def _params(call: Call) -> SDPAParams:
    q, k, v, mask, _ = call
    return SDPAParams(q, k, v, mask, 0.0, False, k.shape[1] != q.shape[1])


def _part_count(call: Call) -> int | None:
    """Parts of the keys that fill the card where torch has no flash backend, as on Windows. None if that is no use."""
    (batch, heads, _, _), keys = call.q.shape, call.k.shape[2]
    multiprocessors = torch.cuda.get_device_properties(call.q.device).multi_processor_count
    if keys < MIN_KEYS_TO_SPLIT or 2 * batch * heads > multiprocessors or not is_plain(call):
        return None
    most = min(2 * multiprocessors // heads, keys // KEY_TILE)
    # Keys that are left over take three more launches.
    return next((parts for parts in range(most, most // 2, -1) if keys % parts == 0), most)


def _by_parts(q: Tensor, k: Tensor, v: Tensor, scale: float | None, parts: int) -> Tensor:
    """Attention on [heads, tokens, dim], with parts of the keys as the batch, joined by their softmax sums."""
    heads, rows, dim = q.shape

    def attend(start: int, count: int, size: int) -> tuple[Tensor, Tensor]:
        """Results as [parts, rows, heads, dim], which is their order in memory, and sums as [rows, heads, parts]."""
        keys, values = (t.narrow(1, start, count * size).unflatten(1, (count, size)).transpose(0, 1) for t in (k, v))
        result, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q.expand(count, -1, -1, -1), keys, values, None, True, scale=scale
        )
        return result.transpose(1, 2), log_sums[..., :rows].transpose(0, 2)

    length, rest = divmod(k.shape[1], parts)
    results, log_sums = attend(0, parts, length)
    if rest:
        last_result, last_log_sums = attend(parts * length, 1, rest)
        results, log_sums = torch.cat([results, last_result]), torch.cat([log_sums, last_log_sums], 2)
    weights = log_sums.softmax(2).to(q.dtype).reshape(rows * heads, 1, -1)
    return torch.bmm(weights, results.flatten(1, 2).transpose(0, 1)).view(1, rows, heads, dim).transpose(1, 2)
