"""The attention that the guard compares with: which of torch's backends runs it, and whether a whole call is quick."""

import math

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from ... import kernel
from .call import Call

# Scores times head dim that one multiprocessor gets through in a millisecond of FlashAttention-2, roughly.
WORK_PER_MS, WORK_PER_MS_ON_HOPPER = 3e8, 6e8
KEY_TILE = 128
MIN_KEYS_TO_SPLIT = 2048


def unquantized(call: Call) -> Tensor:
    """A GPU keeps to 16 bits: fp32 copies of K and V would cost more than the call itself."""
    q, k, v, mask, scale = call
    if not q.is_cuda or (mask is not None and mask.dtype not in (torch.bool, q.dtype)):
        return kernel.exact_attention(q, k, v, mask, scale=scale).to(q.dtype)
    if _has_flash(call):
        # Of SDPA's backends only this one spreads a few rows over the whole card, by splitting the keys.
        # Choosing it through sdpa_kernel would change the setting for the other GPUs' threads too.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
    if length := _part_length(call):
        return torch.stack([_by_parts(*item, scale, length) for item in zip(q, k, v, strict=True)]).to(q.dtype)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] != q.shape[1])


def is_quick(call: Call) -> bool:
    """Whether all of the call takes about a millisecond or less: less than a host needs to start the next step."""
    if not (call.q.is_cuda and _has_flash(call)):
        return False
    card = torch.cuda.get_device_properties(call.q.device)
    rate = WORK_PER_MS_ON_HOPPER if card.major == 9 else WORK_PER_MS
    return call.q.numel() * call.k.shape[2] <= rate * card.multi_processor_count


def _params(call: Call) -> SDPAParams:
    q, k, v, mask, _ = call
    return SDPAParams(q, k, v, mask, 0.0, False, k.shape[1] != q.shape[1])


def _has_flash(call: Call) -> bool:
    return call.q.shape[3] % 8 == 0 and can_use_flash_attention(_params(call))


def _part_length(call: Call) -> int | None:
    """Keys per part that fill the card where torch has no flash backend, as on Windows. None if splitting is no use."""
    (batch, heads, _, _), keys = call.q.shape, call.k.shape[2]
    multiprocessors = torch.cuda.get_device_properties(call.q.device).multi_processor_count
    if keys < MIN_KEYS_TO_SPLIT or 2 * batch * heads > multiprocessors:
        return None
    if call.mask is not None or call.k.shape[1] != heads or not can_use_efficient_attention(_params(call)):
        return None
    return KEY_TILE * math.ceil(keys / KEY_TILE / (2 * multiprocessors // heads))


def _by_parts(q: Tensor, k: Tensor, v: Tensor, scale: float | None, length: int) -> Tensor:
    """Attention on [heads, tokens, dim], with parts of the keys as the batch, joined by their softmax sums."""

    def attend(start: int, parts: int, size: int) -> tuple[Tensor, Tensor]:
        keys, values = (t.narrow(1, start, parts * size).unflatten(1, (parts, size)).transpose(0, 1) for t in (k, v))
        result, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q.expand(parts, -1, -1, -1), keys, values, None, True, scale=scale
        )
        return result, log_sums[..., : q.shape[1], None]

    whole, rest = divmod(k.shape[1], length)
    results, log_sums = attend(0, whole, length)
    if rest:
        last_result, last_log_sums = attend(whole * length, 1, rest)
        results, log_sums = torch.cat([results, last_result]), torch.cat([log_sums, last_log_sums])
    return (results * log_sums.softmax(0)).sum(0)
