"""One of two processes in yunchang's ring attention, with us in Sage's place: `yunchang_rank.py RANK FOLDER`."""

import json
import sys
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import conftest  # noqa: F401 (it loads the checkout as int8_attention)
import torch
import torch.distributed as dist

from int8_attention import kernel
from int8_attention.kernel.calls import sage

KINDS = ("SAGE_AUTO", "SAGE_FP16", "SAGE_FP16_TRITON", "SAGE_FP8", "SAGE_FP8_SM90")
SCALE = 0.1


def distances(rank):
    import yunchang
    from yunchang.kernels import AttnType

    q, k, v = torch.randn(3, 1, 256, 2, 64, generator=torch.Generator().manual_seed(0))
    k = k + (torch.arange(256) < 128)[:, None, None] / 2  # so that the ranks' keys differ in weight
    for causal in (False, True):
        whole = (tensor.transpose(1, 2) for tensor in (q, k, v))
        exact = kernel.exact_attention(*whole, scale=SCALE, causal=causal).transpose(1, 2).chunk(2, 1)[rank]
        own = [tensor.chunk(2, 1)[rank].bfloat16() for tensor in (q, k, v)]
        for kind in KINDS:
            out = yunchang.ring_flash_attn_func(*own, softmax_scale=SCALE, causal=causal, attn_type=AttnType[kind])
            yield kind + " causal" * causal, ((out - exact).norm() / exact.norm()).item()


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    sage.attention = kernel.reference_attention
    sys.modules["sageattention"] = kernel
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), timedelta(seconds=90), world_size=2, rank=rank)
    (folder / f"{rank}.json").write_text(json.dumps(dict(distances(rank))))
    dist.destroy_process_group()
