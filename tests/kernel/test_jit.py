import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.jit import cache, nvrtc
from int8_attention.kernel.jit.errors import JitError

SOURCES = {"a.cu": "source", "b.cuh": "header"}
NVRTC_SET_UP = ("Version", "GetNumSupportedArchs", "GetSupportedArchs", "CreateProgram")


class CountingCompiler:
    version = (13, 0)
    compiles = 0

    def compile(self, name, sources, architecture, options):
        self.compiles += 1
        return nvrtc.Compiled(repr((self.version, name, sources, architecture, options)).encode(), "")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_chosen", None)
    kernel.set_cache_directory(str(tmp_path / "Zoë 模型" / "cache"))
    return kernel.cache_directory()


def build(compiler, sources=SOURCES, architecture="sm_89", options=("-DA=1",)):
    return cache.compile_cached(compiler, "a.cu", sources, architecture, options)


def test_the_second_build_comes_from_disk(folder):
    compiler = CountingCompiler()
    assert build(compiler) == build(compiler)
    assert (compiler.compiles, len(list(folder.iterdir()))) == (1, 1)


def test_sources_options_target_and_compiler_are_in_the_key(folder):
    compiler = CountingCompiler()
    changes = [{}, {"sources": {**SOURCES, "b.cuh": "new"}}, {"architecture": "sm_86"}, {"options": ("-DA=2",)}]
    images = {build(compiler, **change) for change in changes}
    compiler.version = (12, 8)
    assert len({*images, build(compiler)}) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_costs_one_recompile(folder, damage):
    compiler = CountingCompiler()
    image = build(compiler)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert build(compiler) == build(compiler) == image
    assert compiler.compiles == 2


def test_another_kernels_file_is_not_taken(folder):
    compiler = CountingCompiler()
    image = build(compiler)
    (path,) = folder.iterdir()
    build(compiler, options=("-DA=2",))
    (other,) = set(folder.iterdir()) - {path}
    other.replace(path)
    assert build(compiler) == image


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("a file is in the way")
    assert build(CountingCompiler()) == CountingCompiler().compile("a.cu", SOURCES, "sm_89", ("-DA=1",)).image


def test_a_refused_rename_leaves_nothing_behind(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError("in use by another process")

    monkeypatch.setattr(Path, "replace", refuse)
    assert build(CountingCompiler())
    assert list(folder.iterdir()) == []


def test_many_writers_share_a_folder(folder):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: build(CountingCompiler()), range(64)))) == 1
    assert len(list(folder.iterdir())) == 1


# The files of NVIDIA's 12.8.93 and 13.0.88 wheels. Torch's Windows builds hold the same ones in torch/lib.
WINDOWS_12 = ["nvrtc64_120_0.dll", "nvrtc-builtins64_128.dll", "nvrtc64_120_0.alt.dll"]
WINDOWS_13 = ["nvrtc64_130_0.dll", "nvrtc-builtins64_130.dll", "nvrtc64_130_0.alt.dll"]
INSTALLS = [
    (12, "torch/lib", WINDOWS_12),
    (13, "torch/lib", WINDOWS_13),
    (12, "nvidia/cuda_nvrtc/bin", WINDOWS_12),
    (13, "nvidia/cu13/bin/x86_64", WINDOWS_13),
    (12, "nvidia/cuda_nvrtc/lib", ["libnvrtc.so.12", "libnvrtc-builtins.so.12.8", "libnvrtc.alt.so.12"]),
    (13, "nvidia/cu13/lib", ["libnvrtc.so.13", "libnvrtc-builtins.so.13.0", "libnvrtc.alt.so.13"]),
]


@pytest.mark.parametrize(("major", "place", "names"), INSTALLS)
def test_the_library_of_torchs_major_is_found_with_its_builtins(tmp_path, major, place, names):
    for other_major, other_place, other_names in INSTALLS:
        if other_major != major or other_place == place:
            (tmp_path / other_place).mkdir(parents=True, exist_ok=True)
            for name in other_names:
                (tmp_path / other_place / name).touch()
    library = tmp_path / place / names[0]
    assert nvrtc.candidates(tmp_path / "torch", major, names[0].endswith(".dll")) == [str(library), names[0]]
    assert nvrtc.builtins_beside(library) == [tmp_path / place / names[1]]


@pytest.mark.parametrize(
    ("cuda", "message"),
    [(None, "not a CUDA build"), ("11.8", "12 or later"), ("99.0", "did not load.*reinstall torch")],
)
def test_no_nvrtc_says_what_to_do(monkeypatch, cuda, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(JitError, match=message):
        nvrtc.find_nvrtc.__wrapped__()


@pytest.mark.skipif(sys.platform != "win32" or "NVRTC_12_PATH" not in os.environ, reason="needs NVRTC 12 on Windows")
def test_a_library_found_by_its_bare_name_finds_its_builtins():
    library = Path(os.environ["NVRTC_12_PATH"])
    with os.add_dll_directory(library.parent):  # as torch does for a conda environment
        compiler = nvrtc.Nvrtc(library.name)
    assert Path(compiler.path) == library
    assert compiler.compile("a.cu", {"a.cu": "__global__ void a() {}"}, "sm_89", ()).image.startswith(b"\x7fELF")


def test_after_a_crash_on_windows_no_thread_enters_nvrtc_again(tmp_path):
    library = mock.Mock(**{f"nvrtc{name}.return_value": 0 for name in NVRTC_SET_UP})
    with mock.patch("ctypes.CDLL", return_value=library), mock.patch("sys.platform", "win32"):
        compiler = nvrtc.Nvrtc(tmp_path / "nvrtc64_130_0.dll")

    def crash(*_):
        assert compiler._turn.locked()
        raise OSError("exception: access violation")

    library.nvrtcCompileProgram.side_effect = crash
    for _ in range(2):
        with pytest.raises(JitError, match=r"crashed \(exception: access violation\); update the NVIDIA driver"):
            compiler.compile("a.cu", SOURCES, "sm_89", ())
    assert (library.nvrtcCompileProgram.call_count, library.nvrtcDestroyProgram.call_count) == (1, 0)


def test_a_tilde_in_the_cache_folder_means_home(monkeypatch):
    monkeypatch.setattr(cache, "_chosen", None)
    kernel.set_cache_directory("~/x")
    assert kernel.cache_directory() == cache.Path.home() / "x"
