"""Everything that may stand where a backend is named."""

from collections.abc import Sequence
from pathlib import Path

from ...backends import registry
from ...backends.errors import UsageError, choose, fold
from ...backends.protocol import Quantizer
from ..stored.output_file import OutputFile
from ..stored.recording import MANIFEST, Recording, is_recording
from .remote import RemoteBackend


def kind_of(spec: str) -> str:
    """`named`, `function`, `recording` or `file`."""
    target = spec.partition(",")[0]
    if fold(target) in map(fold, registry.backend_names()):
        return "named"
    if target.endswith(".safetensors"):
        return "file"
    if Path(target).is_dir():
        return "recording"
    if registry.is_function(target):
        return "function"
    return "recording" if "/" in target or Path(target).exists() else "named"


def load_backend(spec: str) -> Quantizer:
    target, _, options = spec.partition(",")
    kind, path = kind_of(spec), Path(target).expanduser()
    if kind == "file":
        return OutputFile(path, options)
    if kind == "recording":
        if not is_recording(path):
            raise UsageError(
                f"{target}: " + (f"not a recording: no {MANIFEST} in it" if path.exists() else "no such file")
            )
        return Recording(path)
    items = options.split(",")
    python = next((item for item in items if fold(item).startswith("python=")), None)
    if python is None:
        return registry.load(spec)
    return RemoteBackend(",".join([target, *(item for item in items if item != python)]), python.partition("=")[2])


def canonical(spec: str) -> str:
    """A named backend under its proper spelling."""
    name, comma, options = spec.partition(",")
    return choose(name, registry.backend_names(), "backend") + comma + options if kind_of(spec) == "named" else spec


def split_specs(typed: Sequence[str]) -> list[str]:
    """Commas separate backends, except before an option."""
    specs: list[str] = []
    for word in (word.strip() for item in typed for word in item.split(",") if word.strip()):
        if "=" in word and specs:
            specs[-1] += f",{word}"
        else:
            specs.append(word)
    return list(dict.fromkeys(map(canonical, specs)))
