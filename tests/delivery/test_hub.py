"""kernel/ by itself, through Hugging Face's `kernels`."""

import inspect
import subprocess
import sys

import pytest
import torch
from checkout import ROOT
from torch.nn.functional import scaled_dot_product_attention as sdpa

from int8_attention import kernel
from int8_attention.bench import output
from int8_attention.bench.cli import main

kernels = pytest.importorskip("kernels", minversion="0.19")


@pytest.fixture(scope="module")
def loaded():
    return kernels.get_local_kernel(ROOT / "kernel")


@pytest.fixture
def qkv():
    return torch.randn(3, 1, 2, 200, 64, generator=torch.Generator().manual_seed(0)).half().unbind()


@kernels.use_kernel_forward_from_hub("Attention")
class Attention(torch.nn.Module):
    def forward(self, query, key, value, attn_mask=None, is_causal=False, scale=None):
        return sdpa(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


def kernelized(device):
    repository = kernels.LocalLayerRepository(ROOT / "kernel", layer_name="Int8Attention")
    with kernels.use_kernel_mapping({"Attention": {device: repository}}, inherit_mapping=False):
        return kernels.kernelize(Attention(), mode=kernels.Mode.INFERENCE, device=device)


def test_it_loads_beside_the_package_with_every_public_name(loaded, qkv):
    assert loaded is not kernel and not loaded.__name__.startswith("int8_attention.")
    assert {"attention", "int8_attention", "int8_attention_forward", "layers"} <= set(loaded.__all__)
    assert all(hasattr(loaded, name) for name in kernel.__all__) and not hasattr(loaded, "diffusers")
    assert torch.equal(loaded.reference_attention(*qkv), kernel.reference_attention(*qkv))


def test_each_copy_has_ops_of_its_own(loaded):
    assert loaded._ops.add_op_namespace_prefix("attention") != kernel._ops.add_op_namespace_prefix("attention")


def test_kernelize_swaps_in_our_layer(loaded, qkv, monkeypatch):
    module = kernelized("cpu")
    assert (
        inspect.signature(module.forward).parameters.keys() == inspect.signature(Attention().forward).parameters.keys()
    )
    monkeypatch.setattr(loaded.layers, "attention", loaded.reference_attention)
    mask = torch.arange(200)[None] < 150
    assert torch.equal(module(*qkv, mask, scale=0.2), kernel.reference_attention(*qkv, mask, scale=0.2))
    assert torch.equal(module(*qkv, is_causal=True), kernel.reference_attention(*qkv, causal=True))


def test_the_benchmark_takes_a_local_folder(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(loaded, "reference_attention", lambda q, *_, **__: q)
    assert main(["benchmark", "1x1x64x32", "--kernel", str(ROOT / "kernel"), "--output", str(tmp_path)]) == 1
    assert output.read(tmp_path / "results.json").rows[0].cells[0].status == "FAIL"


def test_the_staged_project_is_one_that_kernel_builder_reads(tmp_path):
    subprocess.run([sys.executable, ROOT / ".ci" / "stage_hub.py", "owner/name", tmp_path / "hub"], check=True)
    assert [str(backend) for backend in kernels._rust.Build.open(tmp_path / "hub").general.backends] == ["cuda"]
    package = tmp_path / "hub" / "torch-ext" / "int8_attention"
    assert list(package.glob("csrc/*.cu")) and not (package / "_ops.py").exists()


@pytest.mark.gpu
def test_the_layer_runs_the_kernel(qkv):
    qkv = [tensor.cuda() for tensor in qkv]
    assert torch.equal(kernelized("cuda")(*qkv), kernel.attention(*qkv))
