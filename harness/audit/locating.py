"""From what a user has typed to the files of a model: a folder, a GGUF file, a pipeline's root or a hub name."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...backends.documents import read_json
from ...backends.errors import UsageError, one_line
from ...cases.model_folders import is_a_second_copy, safetensors_in
from ...reports.words import some
from .files.folder import VOCABULARIES
from .gguf.header import first_part

_REPOSITORY = r"[A-Za-z0-9][\w.-]*/[\w.-]+"
_HUB_NAME = re.compile(rf"({_REPOSITORY})(?:@([\w.-]+))?(?:[:/]([\w./-]+))?", re.ASCII)
_PIPELINE = "model_index.json"
_CARD = "README.md"
_MOST_NAMED = 12


def located(typed: Path, download: bool = False) -> Path:
    """A folder of safetensors files or of a pipeline's parts, or the first file of a GGUF model."""
    path, wanted = typed.expanduser(), ""
    if not path.exists():
        if typed.parts[0] in ("http:", "https:"):
            raise UsageError("audit takes no URL; write a model on the hub as owner/name, or owner/name/file.gguf")
        name = _HUB_NAME.fullmatch(typed.as_posix())
        if not name or ".." in typed.parts:
            raise UsageError(f"{typed}: no such {'file' if _is_gguf(typed) else 'folder'}")
        wanted = name[3] or ""
        path = _snapshot(typed, name[1], name[2], wanted, download)
        if (path / wanted).is_dir():
            path, wanted = path / wanted, ""
        if not _files_to_read([str(each.relative_to(path)) for each in path.rglob("*")], wanted, typed):
            raise UsageError(f"{typed}: the Hugging Face cache has none of its weights; --download fetches them")
    if path.is_dir() and (wanted or not safetensors_in(path)):
        names = [str(each.relative_to(path)) for pattern in ("*", "*/*") for each in path.glob(pattern)]
        path = path / first if (first := _one_gguf(names, wanted, typed)) else path
    return first_part(path)


def parts_of(root: Path) -> list[str]:
    """The folders of a pipeline that hold weights. None unless it is one."""
    if not (root / _PIPELINE).is_file() or safetensors_in(root):
        return []
    listed = [
        name for name, entry in read_json(root / _PIPELINE, dict).items() if isinstance(entry, list) and all(entry)
    ]
    names = [name for name in listed if not name.startswith("_") and name.isidentifier()]
    for name in names:
        if not (root / name).is_dir():
            raise UsageError(f"{root / name}: no such folder, and {_PIPELINE} lists this part")
    return [name for name in names if (root / name / "config.json").exists() or safetensors_in(root / name)]


def base_model_of(path: Path) -> str | None:
    """The one that its model card names. A card that cannot be read names none."""
    card = (path if path.is_dir() else path.parent) / _CARD
    if not card.is_file():
        return None
    from huggingface_hub import metadata_load  # This takes half a second.

    with suppress(Exception):
        facts = metadata_load(card) or {}
        (name,) = [facts["base_model"]] if isinstance(facts["base_model"], str) else facts["base_model"]
        if facts.get("base_model_relation", "quantized") == "quantized" and re.fullmatch(_REPOSITORY, name, re.ASCII):
            return name
    return None


def _snapshot(typed: Path, repository: str, revision: str | None, wanted: str, download: bool) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    if not download:
        try:  # Asked for no file, it does not mind that some are not there.
            return Path(snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[]))
        except (LocalEntryNotFoundError, HFValidationError):
            if Path(typed.parts[0]).is_dir():
                raise UsageError(f"{typed}: no such folder or file") from None
            absent = "no such folder or file, and the Hugging Face cache has no model of this name"
            raise UsageError(f"{typed}: {absent}; --download fetches one") from None
    try:
        names = list_repo_files(repository, revision=revision)
        if not (files := _files_to_read(names, wanted, typed)):
            raise UsageError(f"{typed}: the repository has no such safetensors or GGUF files")
        folders = {PurePosixPath(file).parent for file in files} | {PurePosixPath()}
        if f"{wanted}/{_PIPELINE}".lstrip("/") in names:  # Its tokenizers and its scheduler have no weights.
            folders |= {PurePosixPath(name).parent for name in names if name.startswith(wanted)}
        beside = (name for name in names if PurePosixPath(name).parent in folders)
        small = [name for name in beside if name.endswith((".json", ".jinja", _CARD, *VOCABULARIES))]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*files, *small]))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{typed}: could not be downloaded ({one_line(error)})") from error


def _files_to_read(names: Collection[str], wanted: str, typed: Path) -> list[str]:
    """Of a repository's files, the weights of the one model that is meant."""
    folder = f"{wanted}/" if wanted else ""
    tensors = [name for name in names if name.endswith(".safetensors") and name.startswith(folder)]
    own = [name for name in tensors if name.count("/") == folder.count("/") + (folder + _PIPELINE in names)]
    if own:
        first = [PurePosixPath(name) for name in own if not is_a_second_copy(PurePosixPath(name).name)]
        covered = {path.parent for path in first}
        return [name for name in own if PurePosixPath(name) in first or PurePosixPath(name).parent not in covered]
    model = _one_gguf(names, wanted, typed)
    return [name for name in names if model and first_part(Path(name)) == Path(model)]


def _one_gguf(names: Collection[str], wanted: str, typed: Path) -> str | None:
    """A repository holds a model in many types. Projectors and importance matrices lie beside them."""
    files = {first_part(Path(name)) for name in names if _is_gguf(Path(name)) and not Path(name).name.startswith(".")}
    models = sorted(str(file) for file in files if not re.search(r"mmproj|imatrix\.gguf$", file.name, re.IGNORECASE))
    if first_part(Path(wanted)) in files:
        return str(first_part(Path(wanted)))
    ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(-00001-of-\d+)?\.gguf$|^{re.escape(wanted)}/", re.IGNORECASE)
    chosen = [name for name in models if not wanted or ending.search(name)]
    if len(chosen) > 1:
        raise UsageError(f"{typed}: it holds several GGUF models, so name one: {some(chosen, _MOST_NAMED)}")
    return chosen[0] if chosen else None


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"
