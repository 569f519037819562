"""INT8 attention for NVIDIA GPUs. Needs only torch: the CUDA sources are compiled on first use."""

from . import layers
from .call_forms import int8_attention, int8_attention_forward
from .cards import environment, kernel_name
from .config import MAX_HEAD_DIM, PRECISIONS, TARGETS, TOLERANCES
from .dispatch import attention
from .errors import AttentionError, KernelUnavailable
from .exact import exact_attention
from .jit.cache import cache_directory, set_cache_directory
from .reference import reference_attention, reference_sparse_attention
from .sage import sageattn, sageattn_varlen
from .sdpa import scaled_dot_product_attention
from .selfcheck import self_check
from .sparse import sparse_attention
from .speed_rule import is_faster, is_sparse_faster
from .stages import record_stages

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
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "self_check",
    "set_cache_directory",
    "sparse_attention",
]
