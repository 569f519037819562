"""A stand-in for WanVideoWrapper: its model type, and the few habits of its sampler and network that the node uses."""

import torch
from torch import nn

MODES_RUN = []


def attention(q, k, v, k_lens=None, attention_mode="sdpa", heads=None, bias=None):
    MODES_RUN.append(attention_mode)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if attention_mode == "sdpa":
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    result = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2)
    return result.flatten(2) if attention_mode == "comfy" else result


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(128, 3 * 128)

    def forward(self, x, **options):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).unbind(2)
        return x + attention(q, k, v, heads=2, **options).flatten(2)


class Network(nn.Module):
    def __init__(self, attention_mode, options):
        super().__init__()
        self.attention_mode, self.options = attention_mode, options
        self.blocks = nn.ModuleList(AttentionBlock() for _ in range(3))

    def forward(self, x, t, current_step, current_step_percentage):
        for block in self.blocks:
            x = block(x, attention_mode=self.attention_mode, **self.options)
        return x


def load(attention_mode="sdpa", **options):
    from comfy.model_patcher import ModelPatcher

    torch.manual_seed(0)
    model, cpu = nn.Module(), torch.device("cpu")
    model.diffusion_model = Network(attention_mode, options)
    return ModelPatcher(model, cpu, cpu)


@torch.inference_mode()
def sample(model, timesteps=(1000, 938, 833, 625), tokens=64, fail_at=None):
    network = model.model.diffusion_model
    network.times_sampled = getattr(network, "times_sampled", 0) + 1
    x = torch.randn(1, tokens, 128, generator=torch.Generator().manual_seed(0))
    for step, t in enumerate(timesteps):
        where = {"t": torch.tensor([t]), "current_step": step, "current_step_percentage": step / len(timesteps)}
        x = (network(None if step == fail_at else x, **where) + network(-x, **where)) / 4 + x
    return x
