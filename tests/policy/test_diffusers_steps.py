from types import SimpleNamespace

import pytest
import torch
from torch import nn

from int8_attention import kernel
from int8_attention.kernel.diffusers.offer import Clock, timestep_arguments
from int8_attention.kernel.diffusers.steps import Loop, StepSettings, Timestep


def test_timesteps_that_round_to_one_number_are_still_two_steps():
    scheduler = SimpleNamespace(timesteps=torch.tensor([1000.0, 999, 998.5, 900]), step_index=None)
    loop, steps = Loop(Timestep(1000, 1000), scheduler), []
    for index, timestep in enumerate(scheduler.timesteps.bfloat16().tolist()):
        for _prompt in range(2):
            assert loop.follow(Timestep(timestep, timestep), scheduler)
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

    assert timestep_arguments(Wrapper(Wrapper(Network()))) == {"timestep": 1}


@pytest.mark.parametrize(
    ("forward", "given"),
    [
        (lambda self, sample, timestep_ratio: 0, {"timestep_ratio": 7}),
        (lambda self, x, decoder_noise_time: 0, {"decoder_noise_time": 7}),
        (lambda self, x, sigma: 0, {"sigma": 7}),
        (lambda self, x, r_timestep, timestep: 0, {"r_timestep": 1, "timestep": 7}),
        (lambda self, x, timestep_cond, added_time_ids, t: 0, {"timestep_cond": 1, "added_time_ids": 2, "t": 7}),
        (lambda self, x, vision_timesteps, sound_timesteps: 0, {"vision_timesteps": 7, "sound_timesteps": 1}),
        (lambda self, x, vision_timesteps, action_timesteps: 0, {"vision_timesteps": [], "action_timesteps": 7}),
    ],
)
def test_the_timestep_is_found_under_any_of_its_names(forward, given):
    network, seen = type("Network", (nn.Module,), {"forward": forward})(), []
    place = SimpleNamespace(denoiser=SimpleNamespace(begin=seen.append))
    network.register_forward_pre_hook(Clock(place, timestep_arguments(network)), with_kwargs=True)
    given = {name: torch.tensor(value) for name, value in given.items()}
    network(None, **given)
    network(None, *given.values())
    assert seen == [7, 7]


def test_a_model_can_be_traced_on_the_meta_device():
    q = torch.empty(1, 2, 8, 16, device="meta")
    assert kernel.scaled_dot_product_attention(q, q, q).shape == q.shape
