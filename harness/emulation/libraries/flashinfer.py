"""FlashInfer. Its own JIT builds the modules with its own flags, and they take the place of its prebuilt ones."""

import shutil
from pathlib import Path
from types import ModuleType

from .. import cache
from ..journal import Journal
from ..shim import Shim
from ..toolkit import build_environment, find_toolkit
from ..workshop import Workshop
from .base import EmulatedLibrary
from .imports import after_import

_BUILD = """
from flashinfer.jit import build_jit_specs
from flashinfer.jit.fp8_quantization import gen_mxfp8_quantization_sm100_module
from flashinfer.jit.quantization import gen_quantization_module
from flashinfer.quantization.fp4_quantization import gen_fp4_quantization_sm100_module

modules = [gen_fp4_quantization_sm100_module(), gen_mxfp8_quantization_sm100_module(), gen_quantization_module()]
build_jit_specs(modules, verbose=True, skip_prebuilt=False)
"""


class EmulatedFlashinfer(EmulatedLibrary):
    name = "flashinfer"
    distribution = "flashinfer-python"
    versions = ">=0.7.8,<0.8"
    backends = ("flashinfer", "flashinfer_host")

    def content_key(self) -> str:
        data = self.package / "data"
        sources = [*cache.files_in(data / "csrc" / "nv_internal"), *(data / "csrc").glob("*quantization*.cu")]
        return cache.key(_BUILD, files=[*sources, *cache.files_in(data / "include")])

    def build(self, workshop: Workshop, folder: Path) -> None:
        environment = build_environment(find_toolkit())
        # Its link line names the driver, which these modules do not call and which this machine need not have.
        (workshop.scratch / "libcuda.so").write_text("/* An empty linker script. */\n", encoding="utf-8")
        environment["LIBRARY_PATH"] += f":{workshop.scratch}"
        environment["FLASHINFER_WORKSPACE_BASE"] = str(workshop.scratch)
        workshop.compile(_BUILD, environment)
        for module in workshop.scratch.glob(".cache/flashinfer/**/cached_ops/*/*.so"):
            (folder / module.stem).mkdir()
            shutil.copy(module, folder / module.stem)

    def install(self, shim: Shim, journal: Journal) -> None:
        def redirect(settings: ModuleType) -> None:
            # Without a build, its JIT compiles whatever it is asked for, which is slow but is emulated too.
            folder = cache.root() / "nothing" if self.unprepared() else self.folder
            vars(settings).update(FLASHINFER_AOT_DIR=folder, FLASHINFER_AOT_DIRS=(folder,), FLASHINFER_AOT_PROVIDERS=())

        after_import("flashinfer.jit.env", redirect)
