import pytest
import torch

from int8_attention import kernel
from int8_attention.bench import doctor
from int8_attention.bench.cli import main


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def test_without_a_gpu_it_gives_the_versions_and_the_reason(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    with pytest.raises(kernel.KernelUnavailable) as reason:
        kernel.kernel_name(torch.device("cuda"))
    for fact in (torch.__version__, *kernel.environment().values(), f"FAIL: {reason.value}"):
        assert fact in printed


def test_an_unwritable_cache_says_what_to_do(cache, capsys):
    cache.write_text("a file in the folder's place")
    main(["doctor"])
    assert "so every start compiles again. Fix" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("launch failed"), "launch failed. Update the NVIDIA driver"),
        (torch.OutOfMemoryError(), "Close the programs"),
    ],
)
def test_each_card_and_precision_gets_its_own_line(monkeypatch, capsys, error, advice):
    def self_check(device, precision):
        if (device.index, precision) == (1, "fast"):
            raise error
        return 0.01

    def refuse(device):
        raise kernel.KernelUnavailable(f"turned off on {device}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(doctor, "describe_card", str)
    monkeypatch.setattr(kernel, "environment", dict)
    monkeypatch.setattr(kernel, "kernel_name", lambda device: "a path")
    monkeypatch.setattr(kernel, "self_check", self_check)
    monkeypatch.setattr(doctor, "check_other_variant", lambda name, device, _: name == "float32" or refuse(device))
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert (printed.count("PASS, 1.00% error"), printed.count("FAIL")) == (3, 3)
    assert advice in printed and "self-check sparsity:  FAIL: turned off on cuda:1" in printed


@pytest.mark.gpu
def test_a_working_card_passes(capsys):
    assert main(["doctor"]) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out
