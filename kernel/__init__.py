"""INT8 attention for NVIDIA GPUs. Needs only torch: the CUDA sources are compiled on first use."""

from . import layers
from .calls.dense import attention
from .calls.forms import int8_attention, int8_attention_forward
from .calls.sage import sageattn, sageattn_varlen
from .calls.sage_kernels import (
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_qk_int8_pv_fp16_triton,
)
from .calls.sdpa import scaled_dot_product_attention
from .calls.sparse import sparse_attention
from .contract.errors import AttentionError, KernelUnavailable
from .contract.sparsity import TOLERANCES, tolerance_at
from .contract.tiles import MAX_HEAD_DIM, PRECISIONS, TARGETS
from .jit.cache import cache_directory, set_cache_directory
from .reference.attention import reference_attention, reference_sparse_attention
from .reference.exact import exact_attention
from .runtime.cards import environment, kernel_name
from .runtime.selfcheck import self_check
from .runtime.speed_rule import is_faster, is_sparse_faster
from .runtime.stages import record_stages

__all__ = [
    "MAX_HEAD_DIM",
    "PRECISIONS",
    "TARGETS",
    "TOLERANCES",
    "AttentionError",
    "KernelUnavailable",
    "attention",
    "cache_directory",
    "environment",
    "exact_attention",
    "int8_attention",
    "int8_attention_forward",
    "is_faster",
    "is_sparse_faster",
    "kernel_name",
    "layers",
    "record_stages",
    "reference_attention",
    "reference_sparse_attention",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "self_check",
    "set_cache_directory",
    "sparse_attention",
    "tolerance_at",
]
