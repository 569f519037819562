import pytest
import torch

from int8_attention.bench.quality.model import SmallWan


@pytest.fixture(scope="module")
def small_wan():
    torch.manual_seed(0)
    model = SmallWan().requires_grad_(False)
    model.to_pixels.normal_(std=0.03)
    return model
