"""What recordings and reproducers have in common: tensors by name, the machine's description, and atomic writes."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from ...backends.errors import UsageError
from ...backends.machine import hardware
from ...backends.protocol import Quantized, Statistics, Task
from ...backends.version import VERSION

_VARIABLES = (
    "NVTE_",
    "FLASHINFER_",
    "TRTLLM_",
    "TRITON_INTERPRET",
    "TRITON_DEFAULT_FP_FUSION",
    "BNB_",
    "ATEN_CPU_CAPABILITY",
    "SAMEBITS_WORKAROUNDS",
)
_PRIVATE = ("TOKEN", "KEY", "SECRET", "PASSWORD", "DIR", "PATH", "REPOSITORY", "BASE", "NVCC")


def environment() -> dict[str, str]:
    """The versions, the hardware and the variables that can change bits."""
    found = {"samebits": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        found["triton"] = metadata.version("triton")
    found |= {"cuda": torch.version.cuda or "none", "hardware": hardware.describe()}
    variables = (name for name in sorted(os.environ) if name.startswith(_VARIABLES) and not name.endswith(_PRIVATE))
    return found | {name: os.environ[name] for name in variables}


def fingerprint(task: Task) -> str:
    """Identifies an input by its bits."""
    digest = hashlib.sha256(repr((tuple(task.x.shape), str(task.x.dtype), task.layout, task.alignment)).encode())
    for tensor in input_tensors(task).values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _own(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    contiguous = torch.contiguous_format
    return {name: t.to("cpu", copy=True, memory_format=contiguous) for name, t in tensors.items() if t is not None}


def input_tensors(task: Task) -> dict[str, Tensor]:
    return _own({"x": task.x, "input_scales": task.input_scales})


def output_tensors(output: Quantized) -> dict[str, Tensor]:
    tensors = {"codes": output.codes, "scales": output.scales, "amax": output.amax, "inverse": output.inverse_scales}
    if stored := output.statistics:
        tensors |= {"scale_codes": stored.codes, "scale_scales": stored.scales, "offset": stored.offset}
    return _own(tensors | {f"padding_{field}": padding for field, padding in output.padding.items()})


def output_from(tensors: Mapping[str, Tensor]) -> Quantized:
    """The inverse of `output_tensors`."""
    nested = "offset" in tensors
    return Quantized(
        tensors["codes"],
        tensors["scales"],
        tensors.get("amax"),
        Statistics(tensors["scale_codes"], tensors["scale_scales"], tensors["offset"]) if nested else None,
        tensors.get("inverse"),
        {name.removeprefix("padding_"): tensor for name, tensor in tensors.items() if name.startswith("padding_")},
    )


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which takes the place of `path` only once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            draft, previous = Path(folder, "new"), Path(folder, "old")
            yield draft
            if draft.is_dir() and path.is_dir():
                path.rename(previous)
            try:
                draft.replace(path)
            except BaseException:
                if previous.exists():
                    previous.rename(path)
                raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def write_file(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file() and not path.is_dir():  # /dev/stdout and the like
        path.write_bytes(data)
        return
    with writing(path.resolve()) as draft:
        draft.write_bytes(data)
