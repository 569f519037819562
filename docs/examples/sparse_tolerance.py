"""How well sparse attention keeps its tolerance on the activations of two small trained transformers.

It needs transformers and matplotlib, and no GPU: the reference makes the kernel's draws.
"""

import argparse

import torch
from real_activations import capture
from torch import Tensor

from int8_attention import kernel


def errors_and_densities(q: Tensor, k: Tensor, v: Tensor, exact: Tensor, tolerance: float, target: str) -> Tensor:
    """[2, heads]: the relative L2 error in tolerances, quantization included, and the share of tiles computed."""
    out, density = kernel.reference_sparse_attention(
        q, k, v, tolerance=tolerance, precision="accurate", target=target, return_density=True
    )
    return torch.cat([(out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3)) / tolerance, density])


def measure(saved: dict[str, Tensor], target: str) -> None:
    for model in sorted({name.split()[0] for name in saved}):
        layers = sorted({name[:-2] for name in saved if name.startswith(model)})
        inputs = ([saved[f"{layer}.{part}"] for part in "qkv"] for layer in layers)
        calls = [(q, k, v, kernel.exact_attention(q, k, v)) for q, k, v in inputs]
        for preset, tolerance in kernel.TOLERANCES.items():
            errors, densities = torch.cat([errors_and_densities(*call, tolerance, target) for call in calls], 1)
            print(
                f"{model}, {calls[0][0].shape[2]:,} tokens, {len(errors)} heads, {preset}:",
                f"density {densities.mean():.0%}; error in tolerances: median {errors.median():.2f},",
                f"ninth decile {errors.quantile(0.9):.2f}, worst {errors.max():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=kernel.TARGETS, default="sm_90", help="whose tiles to use")
    target = parser.parse_args().target
    with torch.no_grad():
        measure(capture(side=1288, tokens=8192), target)
