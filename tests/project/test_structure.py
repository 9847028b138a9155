"""The layout that docs/architecture.md describes."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, source_files

from samebits.reports.model import Run

# What each part may import, besides itself. The longest name that fits a module is its part.
COMMON = {"backends.documents", "backends.errors", "backends.version"}
SPEC = {*COMMON, "backends.spec"}
MACHINE = {*SPEC, "backends.machine"}
NATIVE = {*MACHINE, "backends.native"}
BASE = {*NATIVE, "backends.base"}
BACKENDS = {*BASE, "backends", "backends.reference", "backends.inhouse", "backends.adapters", "backends.gemm"}
BELOW_THE_HARNESS = {*BACKENDS, "cases", "reports"}
SUBJECTS = {*BELOW_THE_HARNESS, "harness.stored", "harness.subjects"}
DIAGNOSIS = {*SUBJECTS, "harness.judge", "harness.mismatch", "harness.diagnosis"}
PARENT = {*SUBJECTS, "harness.trials", "harness.emulation", "harness.gemm", "harness.run"}
MAY_IMPORT = {
    "backends.errors": set(),
    "backends.documents": {"backends.errors"},
    "backends.version": set(),
    "backends.spec": COMMON,
    "backends.machine": COMMON,
    "backends.native": MACHINE,
    "backends.base": NATIVE,
    "backends.reference": BASE,
    "backends.inhouse": BASE,
    "backends.adapters": {*BASE, "backends.reference"},
    "backends.gemm": BACKENDS,
    "backends": BACKENDS,
    "cases": {*BASE, "backends.reference", "backends.gemm"},
    "reports": COMMON,
    "reports.wording.fixes": {*BACKENDS, "reports"},
    "harness.judge": MACHINE,
    "harness.mismatch": {*NATIVE, "reports", "harness.judge"},
    "harness.stored": BELOW_THE_HARNESS,
    "harness.subjects": {*SUBJECTS, "harness.judge"},
    "harness.diagnosis": DIAGNOSIS,
    "harness.trials": DIAGNOSIS,
    "harness.gemm": {*SUBJECTS, "harness.diagnosis", "harness.trials"},
    "harness.gemm.judge": {*SPEC, "backends.gemm"},
    "harness.emulation": {*SUBJECTS, "harness.trials"},
    "harness.emulation.ptx": set(),
    "harness.run": PARENT,
    "harness.audit": {*BELOW_THE_HARNESS, "harness.judge", "harness.mismatch"},
    "harness": {*PARENT, *DIAGNOSIS, "harness.audit"},
}


def part_of(module):
    return max((part for part in MAY_IMPORT if f"{module}.".startswith(f"{part}.")), key=len)


def imported_by(file):
    """Every name that it imports from this project, relatively or not, as a dotted path without `samebits.`."""
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = ["samebits", *package[: len(package) - node.level + 1]] if node.level else []
            names = [".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names]
        else:
            continue
        yield from (name.removeprefix("samebits.") for name in names if name.startswith("samebits."))


def test_imports_run_one_way():
    forbidden = []
    for file in source_files():
        own = part_of(".".join(file.relative_to(ROOT).with_suffix("").parts))
        allowed = {own, *MAY_IMPORT[own]}
        if own == "reports":
            allowed.add("reports.wording.fixes")
        if own == "harness.gemm":
            allowed.add("harness.gemm.judge")
        if own == "harness.emulation":
            allowed.add("harness.emulation.ptx")
        forbidden += [(str(file), name) for name in imported_by(file) if part_of(name) not in allowed]
    assert not forbidden


def test_an_audit_alone_and_one_with_the_original_share_only_what_lies_below_both():
    for own, other in (("alone", "original"), ("original", "alone")):
        imported = {name for file in (ROOT / "harness/audit" / own).rglob("*.py") for name in imported_by(file)}
        assert not [name for name in imported if name.startswith(f"harness.audit.{other}")]


def test_no_folder_has_more_than_18_python_files():
    folders = Counter(file.parent for file in [*source_files(), *(ROOT / "tests").rglob("*.py")])
    assert not [folder for folder, files in folders.items() if files > 18]


def test_no_two_public_classes_have_the_same_name():
    names = Counter(
        name for file in source_files() for name in re.findall(r"^class ([A-Z]\w*)", file.read_text(), re.M)
    )
    assert not [name for name, count in names.items() if count > 1]


def test_the_judge_rounds_with_none_of_torchs_narrow_casts():
    assert not [file for file in (ROOT / "harness/judge").rglob("*.py") if "float8" in file.read_text()]


@pytest.mark.parametrize("folder", ["harness/judge", "harness/mismatch"])
def test_the_fused_judge_and_comparer_include_nothing_from_the_kernels(folder):
    sources = list((ROOT / folder).glob("*.cu*"))
    included = {name for file in sources for name in re.findall(r'#include\s*["<](.*)[">]', file.read_text())}
    assert sources and included <= {file.name for file in sources}


@pytest.mark.parametrize("module", [Run.__module__, "msgspec"])
def test_a_worker_in_another_environment_imports_no_report_and_no_msgspec(module):
    code = f"import sys, samebits.harness.subjects.remote; assert {module!r} not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for file in source_files()} - {Path("harness/toplevel")}
    assert set(listed) == {"samebits", *(".".join(["samebits", *folder.parts]) for folder in folders)}


def test_the_architecture_page_names_only_files_that_exist_and_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`((?:backends|cases|harness|reports|tests|docs)/[a-z0-9_./-]*)`", page))
    assert not [path for path in named if not (ROOT / path).exists()]
    folders = {f"{file.parent.relative_to(ROOT)}/" for file in source_files()}
    assert folders - named == {"harness/emulation/libraries/transformer_engine/"}
