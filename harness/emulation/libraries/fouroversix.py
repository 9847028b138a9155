"""fouroversix's CUDA extension, from the installed package's sources and the CUTLASS in its source release.

Of its sixteen variants, the two that the adapter calls are built. The rest would take a quarter of an hour more.
"""

import json
import shutil
import sysconfig
from itertools import product
from pathlib import Path

import torch

from .. import cache
from ..journal import Journal
from ..ptx.announcements import Announcement
from ..shim import Shim
from ..toolkit import build_environment, find_toolkit
from ..workshop import Workshop
from .base import EmulatedLibrary
from .imports import import_from

_SOURCES = (
    "quantize/fp4_quant_bf16_nvfp4_sm100.cu",
    "quantize/fp4_quant_fp16_nvfp4_sm100.cu",
    "quantize/fp4_quant.cu",
    "bindings.cpp",
)
# As in its setup.py.
_FLAGS = ["--expt-relaxed-constexpr", "-O3", "-DNDEBUG", "-gencode=arch=compute_100a,code=sm_100a"]
_BUILD = """
from torch.utils.cpp_extension import load

load("_C", {sources}, ["-O3"], {flags}, extra_include_paths={headers}, build_directory={scratch!r}, verbose=True)
"""


class FourOverSix(EmulatedLibrary):
    name = "fouroversix"
    distribution = "fouroversix"
    versions = "==1.0.5"
    backends = ("fouroversix_cuda",)

    def content_key(self) -> str:
        interface = (str(torch.__version__), sysconfig.get_config_var("SOABI"))
        return cache.key(interface, _SOURCES, _FLAGS, _refusing_variants(), files=cache.files_in(self.package / "csrc"))

    def build(self, workshop: Workshop, folder: Path) -> None:
        environment = build_environment(find_toolkit())
        release = workshop.source(self.distribution, self.version, {"SKIP_CUDA_BUILD": "1", "FORCE_BUILD": "1"})
        cutlass = release / "third_party" / "cutlass"
        headers = [cutlass / "include", cutlass / "tools" / "util" / "include", self.package / "csrc" / "include"]
        others = workshop.scratch / "other_variants.cpp"
        others.write_text(_refusing_variants(), encoding="utf-8")
        sources = [*(self.package / "csrc" / source for source in _SOURCES), others]
        script = _BUILD.format(
            sources=list(map(str, sources)),
            flags=_FLAGS,
            headers=list(map(str, headers)),
            scratch=str(workshop.scratch),
        )
        workshop.compile(script, environment)
        shutil.copy(workshop.scratch / "_C.so", folder)

    def install(self, shim: Shim, journal: Journal) -> None:
        def locate() -> Path:
            if reason := self.unprepared():
                raise ModuleNotFoundError(reason)
            return self.folder / "_C.so"

        import_from("fouroversix._C", locate)


def _refusing_variants() -> str:
    """C++ for the variants that are left out. They announce a refusal, as a kernel would."""
    refusal = Announcement("fp4_quant_kernel", refusal="only its NVFP4 variants without RHT or transpose are built")
    lines = [
        "#include <cstdio>",
        "struct CUstream_st;",
        "namespace cutlass { struct half_t; struct bfloat16_t; }",
        "namespace fouroversix {",
        "struct FP4_quant_params;",
        "template <typename, bool, bool, bool> void run_fp4_quant_(FP4_quant_params&, CUstream_st*);",
    ]
    for dtype, *flags in product(("half_t", "bfloat16_t"), *[("true", "false")] * 3):
        if flags != ["true", "false", "false"]:
            variant = f"run_fp4_quant_<cutlass::{dtype}, {', '.join(flags)}>(FP4_quant_params&, CUstream_st*)"
            lines.append(f"template <> void {variant} {{ std::fputs({json.dumps(refusal.line)}, stdout); }}")
    return "\n".join([*lines, "}\n"])
