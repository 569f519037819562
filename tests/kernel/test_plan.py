"""A call's offsets, grids and packing, with a stand-in for the card."""

import ctypes
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from int8_attention.kernel.contract import masks
from int8_attention.kernel.contract.sparsity import Sparsity
from int8_attention.kernel.contract.structs import BUFFERS, PROBLEM
from int8_attention.kernel.contract.tiles import choose_tiles
from int8_attention.kernel.runtime import plan
from int8_attention.kernel.runtime.stages import SPARSE_STAGES
from int8_attention.kernel.runtime.variants import Variant

C_TYPES = {"int": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "u64": ctypes.c_uint64}
C_TYPES |= {"float": ctypes.c_float, "Strides": ctypes.c_int64 * 5}
WIDEST_ENTRY = {"query_tiles": 128, "key_tiles": 128, "logits": 16, "values": 16, "masses": 8, "seen": 8, "missed": 16}


def as_cuda_reads(layout, packed):
    """By the C declaration that the kernels are given, and not by the packer."""
    fields = []
    for declaration in layout.definition().split("{")[1].split("}")[0].split(";")[:-1]:
        kind, member = declaration.strip().rsplit(" ", 1)
        name, _, count = member.rstrip("]").partition("[")
        c_type = C_TYPES.get(kind, ctypes.c_uint64)
        fields.append((name, c_type * int(count) if count else c_type))
    return type(layout.name, (ctypes.Structure,), {"_fields_": fields}).from_buffer_copy(packed)


@pytest.fixture
def launch(monkeypatch):
    """Makes a call, and gives what would have reached the driver."""
    seen = SimpleNamespace()

    def launches(_context, _stream, size, steps):
        seen.shared = ctypes.create_string_buffer(size)
        seen.steps = [(name, grid, as_cuda_reads(PROBLEM, problem)) for name, grid, problem in steps]
        return SimpleNamespace(shared=seen.shared, run=lambda: None)

    def call(q, k, v, target="sm_89", sparse=False, extras=None, **options):
        kernels = {name: name for name in ("statistics", "quantize", "attention", *SPARSE_STAGES)}
        card = SimpleNamespace(load=lambda _: kernels, multiprocessors=46, device=q.device, context=None)
        variant = Variant(choose_tiles(target, q.shape[3], "fast"), q.dtype, sparse=sparse)
        mask = masks.for_kernel(None, 1, False)
        made = plan.Plan(card, variant, q, k, v, mask, 0.125, **options)
        seen.out = made.run(q, k, v, mask, extras or plan.Extras())
        seen.buffers, seen.scratch_bytes = as_cuda_reads(BUFFERS, seen.shared), made._scratch_elements * q.itemsize
        return seen

    monkeypatch.setattr(plan, "Launches", launches)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    return call


def tensors(heads, kv_heads, queries, keys, device="meta"):
    sizes = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    return [torch.empty(1, *size, 128, dtype=torch.bfloat16, device=device).transpose(1, 2) for size in sizes]


def test_each_value_reaches_the_member_of_its_name(launch):
    inputs, density = tensors(2, 1, 70, 300, "cpu"), torch.empty(1, 2)
    extras = plan.Extras(1.5, density=density, sparsity=Sparsity(0.25, 0.5, 2**62 + 3, 2**32 + 7))
    call = launch(*inputs, sparse=True, extras=extras)
    got = call.buffers
    assert [*got.input, got.out, got.density] == [x.data_ptr() for x in (*inputs, call.out, density)]
    assert (got.mask, got.key_mask, got.lse, got.k_range_on_device) == (0, 0, 0, 0)
    assert (got.seed, got.step, got.k_range, got.tolerance, got.fixed_density) == (2**62 + 3, 7, 1.5, 0.25, 0.5)


@pytest.mark.parametrize("text_last", [False, True])
def test_tokens_are_counted_from_the_end_that_has_no_text(launch, text_last):
    inputs = tensors(4, 2, 70, 300)
    problem = launch(*inputs, text_last=text_last).steps[0][2]
    for tensor, (_, head, token, channel, start) in zip(inputs, problem.input, strict=True):
        fifth = tensor[0, 1, 5 if text_last else -6, 3]
        assert start + head + 5 * token + 3 * channel == fifth.storage_offset()
    assert problem.first_row + 5 * problem.row_step == (5 if text_last else 64)


def test_the_grids_cover_a_sparse_call(launch):
    # Four query heads of 18 blocks, or 144 samples; two key heads of 65 tiles.
    grids = [step[:2] for step in launch(*tensors(4, 2, 2200, 4100), sparse=True).steps]
    assert grids == [
        *(("statistics", 2 * 3 * 4), ("quantize", 2 * 2 * 65 + 4 * 36)),
        *(("pool", 2 * 65), ("pick", 4 * 144 // 4), ("sample", 4 * 2 * 3)),
        *(("weigh", 18), ("spread", 18), ("draw", 18), ("order", 18), ("attention", 4 * 18)),
    ]


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@pytest.mark.parametrize("shape", [(3, 3, 1, 129), (9, 3, 577, 1345), (40, 40, 75600, 75600)], ids=str)
def test_scratch_parts_are_aligned_and_apart_and_every_head_is_launched_once(launch, target, shape):
    call = launch(*tensors(*shape), target, sparse=True)
    rounds = [problem for name, _, problem in call.steps if name == "attention"]
    assert [head for each in rounds for head in range(each.first_head, each.first_head + each.head_count)] == [
        *range(shape[1])
    ]
    starts = {name[:-3]: getattr(rounds[0], name) for name, _ in rounds[0]._fields_ if name.endswith("_at")}
    assert all(start % WIDEST_ENTRY.get(name, 4) == 0 for name, start in starts.items())
    assert all(low < high for low, high in pairwise([0, *sorted(starts.values()), call.scratch_bytes]))
    assert call.scratch_bytes <= max(256 << 20, call.out.nbytes // 2)
