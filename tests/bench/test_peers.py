"""The peers' adapters, against stand-ins that take each library's layout."""

import sys
import types

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from int8_attention.bench import peers
from int8_attention.bench.contenders import Unsupported


def token_major(q, k, v, *, causal=False):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


LIBRARIES = {
    "fa3_fwd_interface": {"flash_attn_func": token_major},
    "sageattention": {"sageattn": lambda q, k, v, *, is_causal: sdpa(q, k, v, is_causal=is_causal)},
    "comfy_kitchen": {
        "int8_attention": lambda q, k, v: sdpa(q, k, v),
        "int8_attention_is_available": lambda: True,
        "sol_attn": lambda q, k, v: token_major(q, k, v),
        "sol_attn_is_available": lambda device, head_dim: True,
    },
}


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    for name, functions in LIBRARIES.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**functions))


@pytest.fixture
def qkv():
    return torch.randn(3, 2, 3, 20, 8, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize(
    ("name", "causal"),
    [("flash3", False), ("flash3", True), ("sage", False), ("sage", True), ("kitchen", False), ("kitchen-sol", False)],
)
def test_each_library_gets_its_layout(libraries, qkv, name, causal):
    (peer,), _ = peers.load([name])
    torch.testing.assert_close(peer.attention(*qkv, causal), sdpa(*qkv, is_causal=causal))


@pytest.mark.parametrize("name", ["kitchen", "kitchen-sol"])
def test_a_library_without_a_causal_mode_is_skipped(libraries, qkv, name):
    (peer,), _ = peers.load([name])
    with pytest.raises(Unsupported, match="causal"):
        peer.attention(*qkv, True)


def test_absent_peers_are_named_with_the_reason(libraries, monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    found, absent = peers.load(["sage", "flash3", "kitchen"])
    assert [peer.name for peer in found] == ["kitchen"]
    assert "sageattention" in absent["sage"] and "Hopper" in absent["flash3"]


def test_a_library_too_old_for_a_peer_is_named_without_its_path(monkeypatch):
    old = types.ModuleType("comfy_kitchen")
    old.__file__ = "/home/someone/comfy_kitchen.py"
    monkeypatch.setitem(sys.modules, "comfy_kitchen", old)
    assert peers.load(["kitchen-sol"]) == ([], {"kitchen-sol": "cannot import name 'sol_attn' from 'comfy_kitchen'"})


@pytest.mark.parametrize("causal", [False, True])
def test_plain_attention_is_compiled_only_where_its_scores_fit(monkeypatch, qkv, causal):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (peer,), _ = peers.load(["torch-compile"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1000, 1000))
    with pytest.raises(Unsupported, match="does not fit"):
        peer.attention(*qkv, causal)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**6, 10**6))
    torch.testing.assert_close(peer.attention(*qkv, causal), sdpa(*qkv, is_causal=causal))
