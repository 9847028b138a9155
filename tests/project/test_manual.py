"""The commands of the README and the manual run, and their links lead somewhere."""

import os
import re
import sys
import venv
from pathlib import Path

import pytest
import torch
from manual import PAGES, Reader, cloned, with_this_environment
from support import ROOT

from samebits.backends.machine.hardware import HOPPER, capability
from samebits.harness.emulation.libraries import LIBRARIES


@pytest.fixture
def clone():
    return cloned()


@pytest.fixture
def newcomer(clone):
    """The variables of someone without a GPU, whose environment has torch and the libraries, and not yet samebits."""
    venv.create("env", symlinks=True, with_pip=True)
    (site,) = Path("env").glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(torch.__file__).parents[1]))
    own = str(Path(sys.executable).parent)
    others = [folder for folder in os.environ["PATH"].split(os.pathsep) if folder != own]
    scripts = Path("env/bin").absolute()
    (scripts / "pytest").write_text(f'#!/bin/sh\nexec "{scripts}/python" -m pytest "$@"\n')
    (scripts / "pytest").chmod(0o755)
    return {"PATH": os.pathsep.join([str(scripts), *others]), "SAMEBITS": str(clone), "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
def test_the_readme(clone, newcomer):
    if not (ROOT / ".venv/.samebits-ready").exists():
        pytest.skip("make run would have to set up its environment")
    reader = Reader(clone, **newcomer)
    reader.follow(ROOT / "README.md")
    assert reader.commands == 6 and (clone / "report.html").exists()


@pytest.mark.slow
def test_the_tutorial_and_then_the_workflows(newcomer):
    Path("project").mkdir()
    reader = Reader("project", **newcomer)
    reader.follow(ROOT / "docs/tutorial.md")
    reader.follow(ROOT / "docs/ci.md")
    assert reader.commands == 11 and "## samebits PASSED" in Path("project/summary.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["your-kernel.md", "fused.md", "gemm.md", "trainer-and-server.md", "reports.md"])
def test_a_page_of_the_manual(page, clone):
    reader = Reader(clone, **with_this_environment(CUDA_VISIBLE_DEVICES=""))
    reader.follow(ROOT / "docs" / page)
    assert reader.commands


@pytest.mark.slow
def test_the_audit_of_a_real_model(clone):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    producers = Path(sys.prefix, "producers")
    if not producers.exists():
        pytest.skip("make test-slow installs llm-compressor")
    reader = Reader(clone, **with_this_environment(CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(producers)))
    reader.follow(ROOT / "docs/audit.md")
    assert reader.commands == 6


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/trainer-and-server.md", "docs/emulation.md"])
def test_what_a_page_shows_from_hopper(page, clone):
    """It is not marked `gpu`, since it would add minutes to the nightly run."""
    if capability() != HOPPER or any(library.unprepared() for library in LIBRARIES):
        pytest.skip("needs an H100 or an H200, and the libraries prepared for emulation")
    reader = Reader(clone, **with_this_environment())
    reader.follow(ROOT / page, on_a_gpu=True)
    assert reader.commands


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            file = page.parent / target if target else page
            if not file.exists() or (anchor and anchor not in anchors_of(file)):
                broken.append((page.name, target, anchor))
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"{page.name})" not in PAGES[0].read_text()]
