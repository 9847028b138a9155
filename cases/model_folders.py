"""Which files of a model's folder hold its tensors, and whether they are all there."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from ..backends.documents import read_json
from ..backends.errors import UsageError

SINGLE_FILE = "model.safetensors"

_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
_VARIANT = re.compile(r"model(\.safetensors\.index)?\.(fp16|bf16|fp32|non_ema)[.-]")
_OTHER_FORMATS = ("*.npy", "*.pt", "*.pth", "*pytorch_model*.bin")


class Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]
    """From tensors to files."""


def tensor_files(path: Path) -> list[Path]:
    """A shard that is missing is listed too, so that it is an error and not a shorter run."""
    if not path.is_dir():
        return [path]
    if index := index_of(path):
        return [path / name for name in _listed_in(index)]
    if (path / f"{SINGLE_FILE}.index.json").exists():
        return [path / SINGLE_FILE]
    files = _in_one_format(safetensors_in(path)) or _visible(path, *_OTHER_FORMATS)
    if not files:
        raise UsageError(f"{path}: the folder holds no .safetensors, .npy or .pt file")
    return sorted({sibling for file in files for sibling in _with_siblings(file, files)})


def safetensors_in(folder: Path) -> set[Path]:
    return _visible(folder, "*.safetensors")


def index_of(folder: Path) -> Path | None:
    """The file that lists the shards. That of another format counts only where there are no safetensors files.

    transformers leaves an old index behind when it saves one whole file, and then loads that file.
    """
    tensors = safetensors_in(folder)
    indexes = _visible(folder, "*safetensors*.index.json" if tensors else "*.index.json")
    indexes &= _in_one_format(indexes | tensors)
    if not indexes:
        return None
    index = min(indexes, key=lambda each: ("safetensors" not in each.name, each.name.count("."), each.name))
    is_stale = folder / SINGLE_FILE in tensors and SINGLE_FILE not in _listed_in(index)
    return None if is_stale else index


def _visible(folder: Path, *patterns: str) -> set[Path]:
    """macOS keeps each file's attributes in another, whose name starts with `._`."""
    return {file for pattern in patterns for file in folder.glob(pattern) if not file.name.startswith(".")}


def _in_one_format(files: set[Path]) -> set[Path]:
    return {file for file in files if not is_a_second_copy(file.name)} or files


def is_a_second_copy(name: str) -> bool:
    """Mistral ships each model again as `consolidated` files for its own loader, and diffusers in other dtypes."""
    return name.startswith("consolidated") or bool(_VARIANT.search(name))


def _listed_in(index: Path) -> list[str]:
    return sorted(set(read_json(index, Index).weight_map.values()))


def _with_siblings(file: Path, present: Collection[Path]) -> Iterator[Path]:
    """For `model-00002-of-00003.bin`, its neighbours too. Some writers count from 0."""
    yield file
    if numbered := _NUMBERED.fullmatch(file.name):

        def shard(number: int) -> Path:
            return file.with_name(f"{numbered[1]}{number:05}{numbered[3]}")

        last = int(numbered[4]) - (shard(0) in present)
        yield from (shard(n) for n in (int(numbered[2]) - 1, int(numbered[2]) + 1) if 1 <= n <= last)
