"""The call with torch's signature: which kernel gets it, and that torch's answers are left as they are."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from int8_attention import kernel
from int8_attention.kernel import scaled_dot_product_attention as ours
from int8_attention.kernel.calls import sdpa

torchs = F.scaled_dot_product_attention
LONG = 100


@pytest.fixture
def card(monkeypatch):
    """The reference stands in for a card on which calls of at least LONG keys, with no dense mask, are faster."""
    monkeypatch.setattr(sdpa, "_on_a_card", lambda tensor: True)
    monkeypatch.setattr(sdpa, "attention", kernel.reference_attention)
    monkeypatch.setattr(sdpa, "is_faster", lambda *call, **_: call[4] >= LONG and not call[7])


def noise(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(device, dtype).unbind()


q, k, v = noise(2, 4, LONG, 32)
PADDING = (torch.arange(LONG) < 70).view(1, 1, 1, -1)
LEFT_TO_TORCH = {
    "short": ((q, k[:, :, :20], v[:, :, :20]), {}),
    "dense mask": ((q, k, v, torch.ones(LONG, LONG, dtype=torch.bool).tril()), {}),
    "dropout": ((q, k, v, None, 0.5), {}),
    "three axes": ((q[0], k[0], v[0]), {}),
    "narrower values": ((q, k, v[..., :16]), {}),
    "shared keys": ((q, k[:1], v[:1]), {}),
    "float64": (noise(1, 1, LONG, 32, dtype=torch.float64), {}),
    "wide heads": (noise(1, 1, LONG, 512), {"scale": 0.1}),
}


def test_a_long_call_gets_the_kernel_with_its_options(card):
    grouped = (q, k[:, :2], v[:, :2])
    got = ours(*grouped, is_causal=True, scale=0.1, enable_gqa=True)
    assert torch.equal(got, kernel.reference_attention(*grouped, causal=True, scale=0.1))
    mask = PADDING.expand(2, 4, LONG, LONG)
    assert torch.equal(ours(query=q, key=k, value=v, attn_mask=mask), kernel.reference_attention(q, k, v, mask))


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_other_calls_get_torchs_bits(card, name):
    arguments, keywords = LEFT_TO_TORCH[name]
    results = []
    for function in (ours, torchs):
        torch.manual_seed(0)
        results.append(function(*arguments, **keywords))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "arguments", [(q, k[:, :2], v[:, :2]), (q, k.half(), v), (q, k, v, PADDING[..., :7]), (q, k, 1)]
)
def test_bad_calls_get_torchs_error(card, arguments):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        torchs(*arguments)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        ours(*arguments)


def test_gradients_flow(card):
    leaf = q.clone().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(function(leaf, k, v).sum(), leaf)[0] for function in (ours, torchs)))


def test_autocast_converts_mixed_inputs(card):
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ours(q.float(), k.float(), v), kernel.reference_attention(q, k, v))


def test_a_machine_without_the_kernel_gets_torch_and_one_warning(monkeypatch, caplog):
    assert torch.equal(ours(q, k, v), torchs(q, k, v)) and not caplog.text
    monkeypatch.setattr(sdpa, "_on_a_card", lambda tensor: True)
    sdpa._warn_once.cache_clear()
    assert all(torch.equal(ours(q, k, v), torchs(q, k, v)) for _ in range(2))
    assert caplog.text.count("using torch's attention") == 1


def test_it_can_take_torchs_place(card, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", ours)
    short = LEFT_TO_TORCH["short"][0]
    assert torch.equal(F.scaled_dot_product_attention(*short), torchs(*short))


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_torchs_mask_objects_keep_their_meaning(card, monkeypatch, make, assigned):
    call = (q[:, :, :60], k, v, make(60, LONG))
    wanted = torchs(*call).float()
    if assigned:
        monkeypatch.setattr(F, "scaled_dot_product_attention", ours)
    assert (ours(*call) - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_it_runs_the_kernel_under_another_mode_and_torchs_where_memory_is_short(card, monkeypatch, error):
    def full(*_, **__):
        raise error

    with torch.device("cpu"):
        assert torch.equal(ours(q, k, v), kernel.reference_attention(q, k, v))
    monkeypatch.setattr(sdpa, "attention", full)
    assert torch.equal(ours(q, k, v), torchs(q, k, v))


def test_one_compiled_graph_chooses_by_the_real_length(card):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, expected in ((LONG, kernel.reference_attention), (20, torchs)):
        qkv = noise(2, 4, length, 32)
        assert torch.equal(compiled(*qkv), expected(*qkv))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_card_the_speed_rule_chooses(compiled):
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    for length in (64, 8192):
        qkv = noise(1, 8, length, 128, device="cuda")
        taken = kernel.is_faster("cuda", 1, 8, length, length, 128, "fast", dtype=torch.bfloat16)
        expected = kernel.attention if taken else torchs
        assert torch.equal(function(*qkv), expected(*qkv))
