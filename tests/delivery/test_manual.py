"""The manual's links lead somewhere, and its code samples run."""

import functools
import re

import pytest
import torch
from checkout import ROOT, files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_sample(heading, page="python.md", **names):
    section = (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)  # noqa: S102
    return names


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
    assert {(page.parent / link).resolve() for page, link in links if page == PAGES[0]} >= set(PAGES[1:])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_anchors_lead_to_headings():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#(.+?)\)", page.read_text("utf-8"))]
    lost = [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))]
    assert links and lost == []


def test_pages_that_code_names_exist_and_every_template_is_listed():
    names = [name for name in files() if not name.startswith("tests/") and not name.endswith((".jpg", ".png"))]
    text = "\n".join((ROOT / name).read_text("utf-8") for name in names)
    pages = set(re.findall(r"(?<![/\w])(docs/[a-z]+\.md)#?([\w-]*)", text))
    assert pages and [each for each in pages if each[1] not in {"", *anchors(ROOT / each[0])}] == []
    templates = {path.stem for path in ROOT.glob("workflows/*.json")}
    assert set(re.findall(r"`(int8_\w+)`", (ROOT / "docs" / "nodes.md").read_text("utf-8"))) == templates


def test_the_diffusers_sample(monkeypatch):
    pytest.importorskip("diffusers")
    from tiny_pipelines import flux

    pipeline = flux()
    small = functools.partialmethod(type(pipeline).__call__, height=16, width=16, num_inference_steps=2)
    monkeypatch.setattr(type(pipeline), "__call__", small)
    names = run_sample("diffusers", pipeline=pipeline)
    assert names["image"].size == (16, 16) and names["patch"].declined.total() == 4


def test_the_backend_sample():
    pytest.importorskip("diffusers")
    from tiny_pipelines import flux, sample

    names = run_sample("As a diffusers backend", pipeline=flux())
    sample(names["pipeline"], steps=1)
    assert names["patch"].declined.total() == 2


def test_the_pack_authors_sample_and_backend(comfy):
    from comfy.ldm.modules.attention import get_attention_function

    qkv = torch.randn(3, 1, 2, 16, 32)
    got = run_sample("From another node pack")["attend"](*qkv)
    assert torch.equal(got, torch.nn.functional.scaled_dot_product_attention(*qkv))
    name = re.search(r'get_attention_function\("(.+?)"', (ROOT / "docs" / "python.md").read_text("utf-8"))[1]
    assert callable(get_attention_function(name))


@pytest.mark.gpu
def test_the_sageattention_sample():
    names = run_sample("In place of SageAttention")
    assert (names["out"].shape, names["lse"].shape) == ((1, 4608, 24, 128), (1, 24, 4608))


@pytest.mark.gpu
def test_the_kernel_sample():
    names = run_sample("The kernel")
    assert (names["out"] - names["exact"]).norm() < 0.03 * names["exact"].norm()


@pytest.mark.gpu
def test_the_sparse_sample():
    names = run_sample("The call", "sparse.md")
    assert names["out"].isfinite().all() and names["density"].shape == (1, 12)


@pytest.mark.gpu
def test_the_kernels_sample(monkeypatch):
    pytest.importorskip("kernels", minversion="0.19")
    monkeypatch.chdir(ROOT)
    assert run_sample("Hugging Face `kernels`")["out"].isfinite().all()
