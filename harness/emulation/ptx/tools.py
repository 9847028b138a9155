"""What stands in for ptxas, fatbinary and nvlink. Each takes the real program and the arguments meant for it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .lowering import BLACKWELL, HOPPER, lower, refuse
from .rules import RULES, Rewrite
from .syntax import target_of

_ARCHITECTURE = re.compile(r"^(-arch=|--arch=|--gpu-name=|)(sm_\w+)$")
_LACKING = re.compile(r"line (\d+); error\s*: (.*(?:not supported on|requires) \.target.*)")
_IMAGE = re.compile(r"^--image3=kind=(\w+),sm=(\w+),")


class AssemblyError(RuntimeError):
    """Holds what ptxas printed."""


def assemble(ptxas: Path, ptx: str, options: Sequence[str] = (), rules: Sequence[Rewrite] = RULES) -> bytes:
    """Machine code for Hopper. What is not valid for its own target fails as it would have there."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernels.ptx")
        cubin = Path(folder, "kernels.cubin")

        def errors(text: str, *arguments: str) -> str:
            source.write_text(text, encoding="utf-8")
            finished = subprocess.run([ptxas, *arguments, source], capture_output=True, text=True)
            if finished.returncode == 0:
                return ""
            return finished.stderr or f"ptxas ended with status {finished.returncode}"

        target = target_of(ptx)
        if target in BLACKWELL:  # For a virtual architecture, ptxas only checks.
            linking = [option for option in options if option in ("-c", "--compile-only")]
            if log := errors(ptx.rstrip("\0"), *linking, f"-arch={target.replace('sm_', 'compute_')}"):
                raise AssemblyError(log)

        module = lower(ptx, rules)
        while log := errors(str(module), *options, f"-arch={HOPPER}", "-o", str(cubin)):
            reasons = {}
            for line, message in _LACKING.findall(log):
                if function := module.function_at(int(line)):
                    reasons.setdefault(function.name, f"it has no equal on Hopper ({message})")
            if not reasons:
                raise AssemblyError(log)
            module = refuse(module, reasons)
        return cubin.read_bytes()


def ptxas(real: Path, arguments: list[str], targets: Sequence[str] = BLACKWELL) -> int:
    sources = [argument for argument in arguments if argument.endswith(".ptx")]
    if _architecture(arguments) not in targets or len(sources) != 1 or "-o" not in arguments:
        return subprocess.call([real, *arguments])
    output = arguments[arguments.index("-o") + 1]
    settled = (*sources, "-o", output, "-arch", "--gpu-name", "-g")  # The debug information does not survive.
    options = [argument for argument in arguments if argument not in settled and not _ARCHITECTURE.match(argument)]
    try:
        Path(output).write_bytes(assemble(real, Path(sources[0]).read_text(encoding="utf-8"), options))
    except AssemblyError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def triton_ptxas(real: Path, arguments: list[str]) -> int:
    return ptxas(real, arguments, targets=[HOPPER])


def fatbinary(real: Path, arguments: list[str]) -> int:
    """Where there is a rewritten image, it is the only one, so that the driver cannot prefer a Hopper build."""
    images = {argument: found for argument in arguments if (found := _IMAGE.match(argument))}
    rewritten = [image for image, found in images.items() if found[1] == "elf" and f"sm_{found[2]}" in BLACKWELL]
    if not rewritten:
        return subprocess.call([real, *arguments])
    best = max(rewritten, key=lambda image: BLACKWELL.index(f"sm_{images[image][2]}"))
    relabelled = _IMAGE.sub(f"--image3=kind=elf,sm={HOPPER.removeprefix('sm_')},", best)
    return subprocess.call([real, *(argument for argument in arguments if argument not in images), relabelled])


def nvlink(real: Path, arguments: list[str]) -> int:
    if _architecture(arguments) in BLACKWELL:
        arguments = [_ARCHITECTURE.sub(rf"\1{HOPPER}", argument) for argument in arguments]
    return subprocess.call([real, *arguments])


def _architecture(arguments: Sequence[str]) -> str | None:
    return next((found[2] for argument in arguments if (found := _ARCHITECTURE.match(argument))), None)


STAND_INS = {"ptxas": ptxas, "triton_ptxas": triton_ptxas, "fatbinary": fatbinary, "nvlink": nvlink}


def main() -> None:
    name, real, *arguments = sys.argv[1:]
    sys.exit(STAND_INS[name](Path(real), arguments))
