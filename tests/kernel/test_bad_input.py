import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.runtime.plan import check_limits

from .engines import Engine


def half(*shape, **options):
    return torch.zeros(shape, dtype=torch.float16, **options)


GOOD = half(2, 4, 8, 64)
WIDE = half(2, 4, 8, 384)
BAD = [
    ({"q": GOOD[0]}, "q", r"\(4, 8, 64\).*4 axes"),
    ({"k": [1.0]}, "k", "list.*Tensor"),
    ({"v": None}, "v", "NoneType.*Tensor"),
    ({"q": GOOD.to_sparse()}, "q", "sparse"),
    ({"q": GOOD.double()}, "q", "float64.*float16"),
    ({"v": GOOD.bfloat16()}, "v", "bfloat16.*float16"),
    ({"k": GOOD.to("meta")}, "k", "meta.*cpu"),
    ({"k": GOOD[:1]}, "k", "batch size 1.*2"),
    ({"k": GOOD[..., :32]}, "k", "head dim 32.*64"),
    ({"v": GOOD[:, :, :7]}, "v", r"\(2, 4, 7, 64\).*\(2, 4, 8, 64\)"),
    ({"k": GOOD[:, :3], "v": GOOD[:, :3]}, "k", "3 heads.*4"),
    ({"q": WIDE, "k": WIDE, "v": WIDE}, "q", "384.*256"),
    ({"mask": half(8, 7)}, "mask", r"\(8, 7\).*\(2, 4, 8, 8\)"),
    ({"mask": half(1, 1, 1, 8, 8)}, "mask", "broadcast"),
    ({"mask": half(8, 8).long()}, "mask", "int64.*bool"),
    ({"mask": half(8, 8, device="meta")}, "mask", "meta.*cpu"),
    ({"scale": float("nan")}, "scale", "nan.*finite"),
    ({"scale": [1]}, "scale", "finite"),
    ({"scale": 1e35}, "scale", "1e.35.*1e.20"),
    ({"causal": [1]}, "causal", "True or False"),
    ({"precision": "best"}, "precision", "best.*fast"),
    ({"target": "sm_61"}, "target", "sm_61.*sm_75"),
    ({"k_range": 0}, "k_range", "0.*above 0"),
    ({"k_range": float("inf")}, "k_range", "inf.*finite"),
    ({"k_range": torch.ones(2)}, "k_range", r"\(2,\).*one float32"),
]


@pytest.mark.parametrize("function", [kernel.attention, kernel.reference_attention])
@pytest.mark.parametrize(("change", "argument", "message"), BAD)
def test_the_error_names_argument_value_and_limit(function, change, argument, message):
    with pytest.raises(kernel.AttentionError, match=f"^{argument} .*{message}") as error:
        function(**{"q": GOOD, "k": GOOD, "v": GOOD, **change})
    assert error.value.argument == argument


BAD_SPARSE = [
    *(case for case in BAD if case[1] not in ("causal", "k_range")),
    ({"tolerance": -0.1}, "tolerance", "-0.1.*0 to 1"),
    ({"tolerance": "balanced"}, "tolerance", "balanced.*0 to 1"),
    ({"tolerance": float("nan")}, "tolerance", "nan"),
    ({"density": 0}, "density", "0.*to 1"),
    ({"density": 20}, "density", "20.*to 1"),
    ({"seed": 0.5}, "seed", "0.5.*integer"),
    ({"seed": -1}, "seed", "-1.*from 0"),
]


@pytest.mark.parametrize("function", [kernel.sparse_attention, kernel.reference_sparse_attention])
@pytest.mark.parametrize(("change", "argument", "message"), BAD_SPARSE)
def test_so_does_a_sparse_calls(function, change, argument, message):
    test_the_error_names_argument_value_and_limit(function, change, argument, message)


def test_cpu_tensors():
    with pytest.raises(kernel.KernelUnavailable, match=r"cpu.*NVIDIA"):
        kernel.attention(GOOD, GOOD, GOOD)


def test_vmap():
    with pytest.raises(kernel.AttentionError, match="vmap"):
        torch.vmap(kernel.attention)(GOOD[None], GOOD[None], GOOD[None])


def test_gradients():
    with pytest.raises(kernel.AttentionError, match="v requires a gradient"):
        kernel.attention(GOOD, GOOD, GOOD.clone().requires_grad_())


@pytest.mark.parametrize(
    ("q_shape", "keys", "message"),
    [((1, 1, 2**30 + 1), 1, "queries"), ((1, 1, 1), 2**31, "keys"), ((2**16, 2**16, 1), 1, "blocks")],
)
def test_sizes_past_the_grid(q_shape, keys, message):
    with pytest.raises(kernel.AttentionError, match=rf"\d+ {message}.*the limit is \d+"):
        check_limits(half(*q_shape, 64, device="meta"), half(*q_shape[:2], keys, 64, device="meta"))


@pytest.mark.gpu
def test_bad_input_after_a_good_call_launches_nothing():
    q, k, v = Engine("cuda", "fast").inputs(1, 2, 50, 60, 128)
    kernel.attention(q, k, v)
    huge = q[:, :1, :1].expand(2**16, 2**16, 1, 128)
    with kernel.record_stages() as stages:
        for arguments, options in (((q, k, v.cpu()), {}), ((q, k, v), {"k_range": -1}), ((huge, huge, huge), {})):
            with pytest.raises(kernel.AttentionError):
                kernel.attention(*arguments, **options)
    assert stages == []
