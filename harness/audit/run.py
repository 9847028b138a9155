"""An audit from its folders to its results, one for each module."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...backends.errors import UsageError
from ...backends.version import VERSION
from ...cases.files import name_matches
from ...cases.model_folders import safetensors_in
from ...reports.coverage import with_coverage
from ...reports.model import SETTINGS, Audit, Cause, Closeness, ModuleFacts, Result, Run, Verdict
from ...reports.words import natural_order, some
from .alone.codes_and_scales import Values, flaws_in_values, read_values
from .alone.missing import absences
from .alone.plain import flaws_in_plain
from .alone.siblings import Siblings
from .alone.sizes import wrong_sizes
from .alone.static_scales import flaws_in_scales
from .checkpoint import Checkpoint
from .files.fingerprints import digest_of, of_contents, of_headers
from .files.folder import StoredModule
from .files.names import common_name, layer_and_kind
from .flaws import Comparison, Flaw, gathered
from .original.accounting import left_out
from .original.comparer import Comparer
from .original.configs import changed_settings
from .original.model import Original

_MOST_READERS = 4
# After these a comparison with the original would only say the same again.
_UNDECODABLE = ("non-finite-scale", "non-finite-weight", "unusable-global-scale", "vanished-scale", "negative-scale")


@dataclass(frozen=True)
class AuditRequest:
    folder: Path
    original: Path | None = None
    tensors: Sequence[str] = ()
    shard: tuple[int, int] = (0, 1)
    strict: bool = False
    allow: tuple[str, ...] = ()


def audit(request: AuditRequest, command: str = "", advance: Callable[[int, int, str], None] | None = None) -> Run:
    """After Ctrl-C it returns the results so far. Progress is in MiB."""
    checkpoint = Checkpoint(request.folder)
    original = Original(request.original, checkpoint) if request.original else None
    auditor = _Auditor(checkpoint, original)
    chosen = _chosen(auditor.modules(), request.tensors)
    modules = _share(chosen, *request.shard)
    run = _empty_run(request, command, checkpoint, original, chosen)
    run = replace(run, is_an_empty_shard=bool(chosen and not modules))
    total = sum(module.size for module in modules)
    done = 0
    results = []
    readers = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS))
    try:
        for module, values in zip(modules, readers.map(auditor.values, modules), strict=True):
            if advance:
                advance(done >> 20, (total >> 20) + 1, module.name)
            results.append(auditor.result(module, values))
            done += module.size
    except KeyboardInterrupt:
        return replace(run, results=tuple(results), interrupted=True)
    finally:
        readers.shutdown(cancel_futures=True)
    return with_coverage(replace(run, results=tuple(results)))


class _Auditor:
    def __init__(self, checkpoint: Checkpoint, original: Original | None) -> None:
        self._checkpoint = checkpoint
        self._siblings = Siblings(checkpoint)
        self._comparer = Comparer(original) if original else None
        self._by_name: dict[str, list[Flaw]] = defaultdict(list)
        flaws = [*checkpoint.folder.index_flaws(), *wrong_sizes(checkpoint), *checkpoint.reader.flaws()]
        missing = list(absences(checkpoint))
        if original:
            flaws += changed_settings(original)
            missing = _joined(missing, list(left_out(original)))
        for name, flaw in (*flaws, *missing):
            self._by_name[name].append(flaw)

    def modules(self) -> list[StoredModule]:
        """In the model's order, with those that are absent."""
        modules = {name: StoredModule(name, {}) for name in self._by_name} | self._checkpoint.modules
        return sorted(modules.values(), key=lambda module: natural_order(module.name))

    def values(self, module: StoredModule) -> list[Values]:
        """This is mostly waiting for bytes, so threads do it ahead of the rest."""
        return [read_values(weight) for weight in self._checkpoint.read(module).weights]

    def result(self, module: StoredModule, values: list[Values]) -> Result:
        parsed = self._checkpoint.read(module)
        flaws = [*self._by_name.get(module.name, ()), *parsed.flaws]
        flaws += flaws_in_scales(module, parsed, self._checkpoint)
        flaws += flaws_in_plain(module, parsed, self._checkpoint.folder.architecture)
        flaws += flaws_in_values(module, parsed.weights, values)
        comparison = Comparison()
        if module.tensors:
            flaws += self._siblings.flaws(module, parsed, max((each.peak for each in values), default=0.0))
            is_undecodable = any(flaw.id in _UNDECODABLE and flaw.verdict is Verdict.WRONG for flaw in flaws)
            if self._comparer and not is_undecodable:
                comparison = self._comparer.of(module, parsed)
        flaws = sorted(gathered([*flaws, *comparison.flaws]), key=lambda flaw: (-flaw.verdict.rank, not flaw.excerpt))
        without_a_label = "unknown" if module.is_quantized else ""
        format = parsed.format.label if parsed.format else without_a_label
        result = Result(
            Verdict.VALID,
            format or "unquantized",
            module.name,
            ("checkpoint",),
            excerpt=next((flaw.excerpt for flaw in flaws if flaw.excerpt), None),
            blocks=sum(weight.grid.count for weight in parsed.weights),
            module=ModuleFacts(
                *layer_and_kind(module.name),
                format,
                comparison.closeness,
                comparison.error,
                comparison.detail,
                comparison.ratio,
                bool(module.tensors),
            ),
        )
        causes = [
            Cause(flaw.id, flaw.verdict, flaw.text, None, flaw.blocks, flaw.excerpt.block if flaw.excerpt else None)
            for flaw in flaws
        ]
        is_identical = comparison.closeness in (Closeness.IDENTICAL, Closeness.UNCHANGED)
        return result.with_causes(causes, Verdict.IDENTICAL if is_identical else Verdict.VALID)


def _joined(by_config: list[tuple[str, Flaw]], by_original: list[tuple[str, Flaw]]) -> list[tuple[str, Flaw]]:
    """The original knows better what is missing. But a layer or an expert that is absent as a whole is named once."""
    theirs = [common_name(name) for name, _ in by_original]
    wholes = {common_name(name): (name, flaw) for name, flaw in by_config if name.rpartition(".")[2].isdigit()}
    parts = (each for each, name in zip(by_original, theirs, strict=True) if wholes.keys().isdisjoint(_ancestors(name)))
    return [*wholes.values(), *parts]


def _ancestors(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words))]


def _chosen(modules: list[StoredModule], patterns: Sequence[str]) -> list[StoredModule]:
    """A module is judged whole if its name matches, or that of any of its tensors. The config concerns them all."""

    def matches(module: StoredModule, pattern: str) -> bool:
        names = (module.name, *(stored.name for stored in module.tensors.values()))
        return any(name_matches(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(module, pattern) for module in modules):
            names = some([module.name for module in modules], 3)
            raise UsageError(f"no tensor's name matches {pattern!r}; the modules are {names}")
    if not patterns:
        return modules
    return [each for each in modules if each.name.startswith(SETTINGS) or any(matches(each, one) for one in patterns)]


def _share(modules: list[StoredModule], index: int, count: int) -> list[StoredModule]:
    """The largest are dealt first, back and forth, so that the shards take equally long."""
    by_size = sorted(range(len(modules)), key=lambda position: -modules[position].size)
    ours = (position for turn, position in enumerate(by_size) if turn % (2 * count) in (index, 2 * count - 1 - index))
    return [modules[position] for position in sorted(ours)]


def _empty_run(
    request: AuditRequest,
    command: str,
    checkpoint: Checkpoint,
    original: Original | None,
    chosen: Sequence[StoredModule],
) -> Run:
    folders = [checkpoint.folder, *([original.folder] if original else [])]
    digest = of_headers(folders)
    is_a_part = request.shard[1] > 1 or bool(request.tensors)
    unread = (file for folder in folders for file in sorted(safetensors_in(folder.path) - set(folder.files)))
    index, count = request.shard
    their_path = str(request.original) if request.original else None
    return Run(
        command,
        {"samebits": VERSION, "torch": str(torch.__version__), "hardware": "cpu"},
        backends=(),
        results=(),
        require="valid",
        notes=tuple(f"{file} was not read, since transformers does not load it" for file in unread),
        shard=f"{index + 1}/{count}" if count > 1 else None,
        plan=digest_of([digest, *(module.name for module in chosen)]),
        allow=request.allow,
        audit=Audit(
            str(request.folder),
            checkpoint.reader.name,
            digest,
            their_path,
            request.strict,
            contents=of_contents(folders) if is_a_part else None,
            modules=len(checkpoint.modules),
        ),
    )
