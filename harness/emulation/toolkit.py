"""The hook for nvcc: a CUDA toolkit made of links to the real one, but for three programs.

nvcc looks for ptxas, fatbinary and nvlink beside the path by which it was called, so it finds our stand-ins. A build
needs no other change than `CUDA_HOME`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ...backends.errors import UsageError
from . import cache

CUDA_MAJOR = 13
_REPLACED = ("ptxas", "fatbinary", "nvlink")
_REMEDY = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==13.*', or set CUDA_HOME"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    """nvcc's, such as 13.0.88."""

    def program(self, name: str) -> Path:
        return self.home / "bin" / name


def toolkit_at(home: Path) -> Toolkit | None:
    if not all((home / "bin" / name).is_file() for name in ("nvcc", "nvcc.profile", *_REPLACED)):
        return None
    banner = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True, text=True).stdout
    version = re.search(r"\bV(\d+\.[\d.]+)", banner)
    return Toolkit(home.resolve(), version[1]) if version else None


def installed_toolkits() -> list[Toolkit]:
    """Best first: the one that the user named, NVIDIA's wheels, the one on the PATH, the system's."""
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    homes += [folder / f"cu{CUDA_MAJOR}" for folder in _wheel_folders()]
    if nvcc := shutil.which("nvcc"):  # It may be a link or a script, so it is asked where it lives.
        steps = subprocess.run([Path(nvcc).resolve(), "--dryrun", "-E", "any.cu"], capture_output=True, text=True)
        homes += map(Path, re.findall(r"^#\$ TOP=(.*)", steps.stderr, re.MULTILINE))
    homes.append(Path("/usr/local/cuda"))
    return [toolkit for home in dict.fromkeys(homes) if (toolkit := toolkit_at(home))]


def find_toolkit() -> Toolkit:
    found = installed_toolkits()
    for toolkit in found:
        if toolkit.version.startswith(f"{CUDA_MAJOR}."):
            return toolkit
    have = f"{found[0].home} has {found[0].version}" if found else "there is none"
    raise UsageError(f"emulation needs nvcc {CUDA_MAJOR}, and {have}: {_REMEDY}")


def find_program(name: str, remedy: str) -> str:
    """On the PATH, or beside this Python, whose environment need not be activated."""
    path = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if path is None:
        raise UsageError(f"emulation needs {name}, and there is none: {remedy}")
    return path


def find_compiler() -> str:
    return find_program(os.environ.get("CXX", "c++"), "install a C++ compiler, as with apt-get install g++")


def header_environment(toolkit: Toolkit) -> dict[str, str]:
    """Adds the headers that torch's wheels have and the toolkit lacks, such as cuBLAS's.

    They are copied apart, since they would otherwise include their neighbours, which are another version's.
    """
    headers = [path for folder in _wheel_folders() for path in sorted(folder.glob("*/include/*"))]
    lacking = [header for header in headers if not (toolkit.home / "include" / header.name).exists()]

    def copy_into(folder: Path) -> None:
        for header in lacking:
            if header.is_dir():
                shutil.copytree(header, folder / header.name, dirs_exist_ok=True)
            else:
                shutil.copyfile(header, folder / header.name)

    name = f"headers-{cache.key([(header, header.stat().st_size) for header in lacking])}"
    folder = cache.made_once(cache.root() / name, copy_into)
    return {"CPLUS_INCLUDE_PATH": _joined(os.environ.get("CPLUS_INCLUDE_PATH"), str(folder))}


def build_environment(toolkit: Toolkit) -> dict[str, str]:
    """The variables under which whatever is built for sm_100a comes out for Hopper."""
    name = f"toolkit-{cache.key(toolkit, sys.executable, __file__, files=[Path(__file__)])}"
    home = cache.made_once(cache.root() / name, lambda folder: _link(toolkit, folder))
    return header_environment(toolkit) | {
        "CUDA_HOME": str(home),
        "CUDA_PATH": str(home),
        "CUDACXX": str(home / "bin" / "nvcc"),
        "PATH": _joined(str(home / "bin"), os.environ.get("PATH"), str(Path(sys.executable).parent)),
        "LIBRARY_PATH": _joined(os.environ.get("LIBRARY_PATH"), str(home / "unversioned")),
        "TORCH_CUDA_ARCH_LIST": "10.0a",
        "FLASHINFER_CUDA_ARCH_LIST": "10.0a",
        "FLASHINFER_NVCC": str(home / "bin" / "nvcc"),
    }


def write_stand_in(path: Path, name: str, real: Path) -> None:
    """A script that runs one of `ptx.tools.STAND_INS` around the real program."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import ptx.tools; ptx.tools.main()"
    command = shlex.join([sys.executable, "-I", "-S", "-c", start, name, str(real)])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
    path.chmod(0o755)


def _link(toolkit: Toolkit, home: Path) -> None:
    (home / "bin").mkdir()
    for entry in toolkit.home.iterdir():
        if entry.name != "bin":
            (home / entry.name).symlink_to(entry)
    for program in (toolkit.home / "bin").iterdir():
        if program.name in _REPLACED:
            write_stand_in(home / "bin" / program.name, program.name, program)
        else:
            (home / "bin" / program.name).symlink_to(program)
    # NVIDIA's wheels lack the name under which a linker looks for the runtime.
    (home / "unversioned").mkdir()
    (home / "unversioned" / "libcudart.so").symlink_to(toolkit.home / "lib" / f"libcudart.so.{CUDA_MAJOR}")


def _wheel_folders() -> list[Path]:
    package = find_spec("nvidia")
    return [Path(folder) for folder in package.submodule_search_locations or ()] if package else []


def _joined(*folders: str | None) -> str:
    return os.pathsep.join(folder for folder in folders if folder)
