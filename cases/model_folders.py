"""Which files of a model's folder hold its tensors, and whether they are all there."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ..backends.documents import read_json
from ..backends.errors import UsageError

_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
_PATTERNS = (("*.safetensors",), ("*.npy", "*.pt", "*.pth", "*pytorch_model*.bin"))


def tensor_files(path: Path) -> list[Path]:
    """A shard that is missing is listed too, so that it is an error and not a shorter run."""
    if not path.is_dir():
        return [path]
    if index := index_of(path):
        return [path / name for name in _listed_in(index)]
    for patterns in _PATTERNS:
        if files := {file for pattern in patterns for file in path.glob(pattern)}:
            return sorted({sibling for file in files for sibling in _with_siblings(file, files)})
    raise UsageError(f"{path}: the folder holds no .safetensors, .npy or .pt file")


def index_of(folder: Path) -> Path | None:
    """The file that lists the shards. That of another format counts only where there are no safetensors files."""
    indexes = sorted(
        folder.glob("*.index.json"), key=lambda index: ("safetensors" not in index.name, index.name.count("."))
    )
    if indexes and ("safetensors" in indexes[0].name or not any(folder.glob("*.safetensors"))):
        return indexes[0]
    return None


def _listed_in(index: Path) -> list[str]:
    document = read_json(index)
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise UsageError(f"{index}: damaged: it has no weight_map from tensors to files")
    return sorted(set(files.values()))


def _with_siblings(file: Path, present: Collection[Path]) -> Iterator[Path]:
    """For `model-00002-of-00003.bin`, its neighbours too. Some writers count from 0."""
    yield file
    if numbered := _NUMBERED.fullmatch(file.name):

        def shard(number: int) -> Path:
            return file.with_name(f"{numbered[1]}{number:05}{numbered[3]}")

        last = int(numbered[4]) - (shard(0) in present)
        yield from (shard(n) for n in (int(numbered[2]) - 1, int(numbered[2]) + 1) if 1 <= n <= last)
