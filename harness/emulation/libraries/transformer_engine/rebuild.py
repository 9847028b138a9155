# pyright: reportMissingImports=false
"""Compiles Transformer Engine's kernels from the headers in its source release.

A kernel is kept only if its PTX, assembled for sm_100a, gives the very machine code that is in the wheel. That takes
the compiler which built the wheel: the headers branch on its version.
"""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

from .....backends.errors import UsageError
from ... import cache
from ...ptx.rules import MARKED_TENSOR_COPY, RULES
from ...ptx.tools import assemble
from ...toolkit import (
    CUDA_MAJOR,
    Toolkit,
    find_compiler,
    find_program,
    header_environment,
    installed_toolkits,
    toolkit_at,
)
from ...workshop import Workshop

CUBIN = "kernels.cubin"
INDEX = "kernels.json"
"""Lists the kernels whose machine code is the `same` as the wheel's, and those whose code is `different`."""

_RANDOM_HEADER = Path(__file__).with_name("curanddx.hpp")
OWN_FILES = (Path(__file__), _RANDOM_HEADER)

_NVCC = "13.5.37"
_NVCC_WHEELS = "cuda-toolkit[nvcc,cccl,cuobjdump]==13.5.0"
_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-DNVTE_BUILD_NUM_PHILOX_ROUNDS=10")
_HEADERS = (
    "nvfp4/quantize_transpose_nvfp4.cuh",
    "nvfp4/dequantize_nvfp4.cuh",
    "mxfp8/quantize_mxfp8.cuh",
    "mxfp8/dequantize_mxfp8.cuh",
)

# By template, the arguments of the instances that quantize to nearest into unswizzled scales, or decode rows.
_WANTED = {
    "quantize_transpose_nvfp4_tuned_1D_kernel": r"__nv_fp8_e4m3, false, \w+, \w+, \w+",
    "compute_rowwise_amax_kernel": r".*",
    "quantize_transpose_nvfp4_2D_kernel": r".*, __nv_fp8_e4m3, false, true, false, false",
    "dequantize_fp4_kernel": r"float, __nv_fp8_e4m3, false, false, \d+",
    "quantize_contiguous_kernel": r".*, false",
    "quantize_mxfp8_kernel_cast_only": r"[\w:]*CastTraits<\w+, \w+, true, false, false>, 0",
    "quantize_mxfp8_kernel": r"false, false, false, .*, (true, false|false, true), false, 64ul, 64ul, 64ul, false",
    "dequantize_mxfp8_kernel": r"\w+, float, 1ul, 32ul, false",
}


def build(workshop: Workshop, version: str, core_library: Path, folder: Path) -> None:
    if find_spec("elftools") is None:
        raise UsageError("comparing machine code needs pyelftools: pip install pyelftools")
    find_compiler()
    demangler = find_program("c++filt", "install binutils")
    toolkit = _compiler(workshop)
    release = workshop.source("transformer-engine-torch", version, {"CUDA_HOME": str(toolkit.home)})

    unpack = [toolkit.program("cuobjdump"), "-arch", "sm_100a", "-xelf", "all", core_library]
    workshop.run("reading the wheel's machine code", unpack, {})
    theirs = machine_code(workshop.scratch.glob("*.sm_100a.cubin"), _WANTED)
    names = subprocess.run([demangler, "-p"], input="\n".join(theirs), capture_output=True, text=True, check=True)
    instances = sorted(filter(_is_wanted, names.stdout.splitlines()))
    if not instances:
        raise UsageError(f"{core_library} has no quantizer for sm_100a: install the wheel as it is published")

    ptx = _compile(workshop, toolkit, release / "common_headers", instances)
    for_blackwell = [toolkit.program("ptxas"), "-arch=sm_100a", ptx, "-o", "ours.cubin"]
    workshop.run("assembling for Blackwell", for_blackwell, {})
    index = compare(machine_code([workshop.scratch / "ours.cubin"], _WANTED), theirs)
    if not index["same"]:
        raise UsageError(f"none of the rebuilt kernels is the one in {core_library}: install the published wheel")

    workshop.progress(0, None, f"rewriting the {len(index['same'])} kernels that equal the wheel's")
    rules = (*RULES, MARKED_TENSOR_COPY)
    (folder / CUBIN).write_bytes(assemble(toolkit.program("ptxas"), ptx.read_text(encoding="utf-8"), rules=rules))
    (folder / INDEX).write_text(json.dumps(index, indent=1), encoding="utf-8")


def machine_code(cubins: Iterable[Path], containing: Iterable[str]) -> dict[str, set[bytes]]:
    """By mangled name, for the names that contain one of the words. A library may hold many copies of one kernel."""
    from elftools.elf.elffile import ELFFile

    wanted = re.compile("|".join(containing))
    code = defaultdict(set)
    for cubin in cubins:
        if not re.search(wanted.pattern.encode(), cubin.read_bytes()):
            continue
        with cubin.open("rb") as file:
            for section in ELFFile(file).iter_sections("SHT_PROGBITS"):
                if section.name.startswith(".text.") and wanted.search(section.name):
                    code[section.name.removeprefix(".text.")].add(section.data())
    return code


def compare(ours: Mapping[str, set[bytes]], theirs: Mapping[str, set[bytes]]) -> dict[str, list[str]]:
    """A kernel is the same only if it equals every copy, since any of them may be the one that is launched."""
    same = sorted(name for name in ours if ours[name] == theirs.get(name))
    return {"same": same, "different": sorted(set(ours).difference(same))}


def _is_wanted(instance: str) -> bool:
    template, _, arguments = instance.partition("<")
    pattern = _WANTED.get(template.rpartition("::")[2])
    return pattern is not None and re.fullmatch(rf"{pattern} ?>", arguments) is not None


def _compiler(workshop: Workshop) -> Toolkit:
    download = cache.downloads() / f"nvcc-{_NVCC}"
    home = download / "nvidia" / f"cu{CUDA_MAJOR}"
    for toolkit in (*installed_toolkits(), toolkit_at(home)):
        if toolkit and toolkit.version == _NVCC and toolkit.program("cuobjdump").exists():
            return toolkit
    if workshop.may_download:
        step = f"downloading nvcc {_NVCC}"
        cache.made_once(download, lambda into: workshop.pip(step, ["install", "--target", into, _NVCC_WHEELS], {}))
        if toolkit := toolkit_at(home):
            return toolkit
    raise UsageError(
        f"Transformer Engine's wheel was built with nvcc {_NVCC}, and no other gives its machine code: "
        "add --download, or set CUDA_HOME to a toolkit of that version"
    )


def _compile(workshop: Workshop, toolkit: Toolkit, headers: Path, instances: Iterable[str]) -> Path:
    """Taking an instance's address makes the compiler generate it."""
    shutil.copy(_RANDOM_HEADER, headers / "common" / "util")
    lines = [f'#include "common/cast/{header}"' for header in _HEADERS]
    lines += ["const void* instances[] = {", *(f"  (const void*)&{instance}," for instance in instances), "};\n"]
    source = workshop.scratch / "kernels.cu"
    source.write_text("\n".join(lines), encoding="utf-8")
    includes = [f"-I{folder}" for folder in (headers, headers / "common", headers / "common" / "include")]
    command = [toolkit.program("nvcc"), *_FLAGS, *includes, "-arch=sm_100a", "-ptx", source]
    workshop.run("compiling", command, header_environment(toolkit))
    return source.with_suffix(".ptx")
