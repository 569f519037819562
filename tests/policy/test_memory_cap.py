"""The policy on a card that is really full."""

import gc

import pytest
import torch
from torch.nn import functional

from int8_attention.kernel.policy import Call, Declined, Policy, Settings, Site

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def own_memory():
    """A stream has its own blocks, so the gaps that earlier tests left give no room beyond the cap."""
    gc.collect()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.mark.parametrize("max_error", [0, 0.1])
def test_wherever_stock_attention_fits_the_call_is_answered(max_error):
    q, k, v = torch.randn(3, 1, 16384, 24, 128, dtype=torch.bfloat16, device="cuda").transpose(2, 3)
    call, total = Call(q, k, v), torch.cuda.get_device_properties(q.device).total_memory
    wanted = functional.scaled_dot_product_attention(q, k, v)[:, :, ::64].float().cpu()

    def attend():
        policy = Policy(Settings(min_tokens=1, tolerance="balanced", max_error=max_error))
        answer = policy.attend(Site(0), call)
        result = functional.scaled_dot_product_attention(q, k, v) if isinstance(answer, Declined) else answer
        assert (result[:, :, ::64].cpu() - wanted).norm() < 0.15 * wanted.norm()
        (row,) = policy.tally.calls()["int8"] + policy.tally.calls()["declined"]
        return row.get("reason") or row["detour"], row.get("sparse")

    paths = [attend()]  # it also compiles
    for room in (4, 2.8, 2.6, 2.4, 2.2, 2, 1.8, 1.6, 1.4):  # in sizes of Q, of which stock attention's result takes one
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room * q.nbytes) / total)
        try:
            paths.append(attend())
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert paths[0] == paths[1] == attend() == (None, True), paths
    assert paths[-1] == ("out of memory", None), paths
