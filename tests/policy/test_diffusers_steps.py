from types import SimpleNamespace

import torch
from torch import nn

from int8_attention import kernel
from int8_attention.kernel.diffusers.offer import timestep_argument
from int8_attention.kernel.diffusers.steps import Loop, StepSettings


def test_timesteps_that_round_to_one_number_are_still_two_steps():
    scheduler = SimpleNamespace(timesteps=torch.tensor([1000.0, 999, 998.5, 900]), step_index=None)
    loop, steps = Loop(1000.0, scheduler), []
    for index, timestep in enumerate(scheduler.timesteps.bfloat16().tolist()):
        for _prompt in range(2):
            assert loop.follow(timestep, scheduler)
            steps.append(loop.site(StepSettings()).step)
        scheduler.step_index = index + 1
    assert steps == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_wrapper_takes_the_timestep_of_what_it_wraps():
    class Network(nn.Module):
        def forward(self, latent, timestep):
            return latent

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments, **keywords):
            return self.inner(*arguments, **keywords)

    assert timestep_argument(Wrapper(Wrapper(Network()))) == ("timestep", 1)


def test_a_model_can_be_traced_on_the_meta_device():
    q = torch.empty(1, 2, 8, 16, device="meta")
    assert kernel.scaled_dot_product_attention(q, q, q).shape == q.shape
