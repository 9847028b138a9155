"""An audit from its folders to its results, one for each module."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...backends.errors import UsageError
from ...backends.version import VERSION
from ...cases.files import name_matches
from ...reports.coverage import with_coverage
from ...reports.model import Audit, Cause, ModuleFacts, Result, Run, Step, Verdict
from ...reports.words import natural_order, some
from .absences import absences
from .checkpoint import Checkpoint
from .flaws import Flaw, gathered
from .folder import Folder, Module
from .names import common_name, layer_and_kind
from .original import Original
from .relatives import Relatives
from .scalars import scalar_flaws
from .steps import Comparison, Outcome
from .values import Values, read_values

_MOST_READERS = 4
_SAMPLED_TENSORS = 32
_SAMPLED_BYTES = 256
# After these a comparison with the original would only say the same again.
_UNDECODABLE = ("non-finite-scale", "non-finite-weight", "unusable-global-scale", "vanished-scale", "negative-scale")


@dataclass(frozen=True)
class Request:
    folder: Path
    original: Path | None = None
    tensors: Sequence[str] = ()
    shard: tuple[int, int] = (0, 1)
    strict: bool = False
    allow: tuple[str, ...] = ()


def audit(request: Request, command: str = "", advance: Callable[[int, int, str], None] | None = None) -> Run:
    """After Ctrl-C it returns the results so far. Progress is in MiB."""
    checkpoint = Checkpoint(request.folder)
    original = Original(request.original, checkpoint) if request.original else None
    auditor = _Auditor(checkpoint, original)
    chosen = _chosen(auditor.modules(), request.tensors)
    modules = _share(chosen, *request.shard)
    run = _empty_run(request, command, checkpoint, original, chosen)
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
        self._relatives = Relatives(checkpoint)
        self._comparison = Comparison(original) if original else None
        self._by_name: dict[str, list[Flaw]] = defaultdict(list)
        for name, flaw in (*checkpoint.folder.index_flaws(), *absences(checkpoint)):
            self._by_name[name].append(flaw)
        named = set(map(common_name, self._by_name))
        for name, flaw in original.left_out() if original else ():
            if common_name(name) not in named:
                self._by_name[name].append(flaw)

    def modules(self) -> list[Module]:
        """In the model's order, with those that are absent."""
        modules = {name: Module(name, {}) for name in self._by_name} | self._checkpoint.modules
        return sorted(modules.values(), key=lambda module: natural_order(module.name))

    def values(self, module: Module) -> list[Values]:
        """This is mostly waiting for bytes, so threads do it ahead of the rest."""
        return [read_values(weight) for weight in self._checkpoint.read(module).weights]

    def result(self, module: Module, values: list[Values]) -> Result:
        reading = self._checkpoint.read(module)
        flaws = [*self._by_name.get(module.name, ()), *reading.flaws, *scalar_flaws(module, reading)]
        flaws += [flaw for each in values for flaw in each.flaws]
        outcome = Outcome()
        if module.tensors:
            flaws += self._relatives.flaws(module, reading, max((each.peak for each in values), default=0.0))
            if self._comparison and not any(
                flaw.id in _UNDECODABLE and flaw.verdict is Verdict.WRONG for flaw in flaws
            ):
                outcome = self._comparison.of(module, reading)
        flaws = sorted(gathered([*flaws, *outcome.flaws]), key=lambda flaw: (-flaw.verdict.rank, not flaw.excerpt))
        scheme = reading.scheme.label if reading.scheme else "unknown" * module.is_quantized
        result = Result(
            Verdict.VALID,
            scheme or "unquantized",
            module.name,
            ("checkpoint",),
            excerpt=next((flaw.excerpt for flaw in flaws if flaw.excerpt), None),
            blocks=sum(weight.grid.count for weight in reading.weights),
            module=ModuleFacts(*layer_and_kind(module.name), scheme, outcome.step, outcome.error, outcome.detail),
        )
        causes = [
            Cause(flaw.id, flaw.verdict, flaw.text, None, flaw.blocks, flaw.excerpt.block if flaw.excerpt else None)
            for flaw in flaws
        ]
        is_identical = outcome.step in (Step.IDENTICAL, Step.UNCHANGED)
        return result.with_causes(causes, Verdict.IDENTICAL if is_identical else Verdict.VALID)


def _chosen(modules: list[Module], patterns: Sequence[str]) -> list[Module]:
    """A module is judged whole if its name matches, or that of any of its tensors."""

    def matches(module: Module, pattern: str) -> bool:
        names = (module.name, *(stored.name for stored in module.tensors.values()))
        return any(name_matches(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(module, pattern) for module in modules):
            names = some([module.name for module in modules], 3)
            raise UsageError(f"no tensor's name matches {pattern!r}; the modules are {names}")
    return [module for module in modules if not patterns or any(matches(module, each) for each in patterns)]


def _share(modules: list[Module], index: int, count: int) -> list[Module]:
    """The largest are dealt first, back and forth, so that the shards take equally long."""
    by_size = sorted(range(len(modules)), key=lambda position: -modules[position].size)
    ours = (position for turn, position in enumerate(by_size) if turn % (2 * count) in (index, 2 * count - 1 - index))
    return [modules[position] for position in sorted(ours)]


def _empty_run(
    request: Request, command: str, checkpoint: Checkpoint, original: Original | None, chosen: Sequence[Module]
) -> Run:
    folders = [checkpoint.folder, *([original.folder] if original else [])]
    digest = _digest(fact for folder in folders for fact in _fingerprint(folder))
    notes = [
        f"{folder.path / name} is in no index, and was not read" for folder in folders for name in folder.unread_files()
    ]
    index, count = request.shard
    their_path = str(request.original) if request.original else None
    return Run(
        command,
        {"samebits": VERSION, "torch": str(torch.__version__), "hardware": "cpu"},
        backends=(),
        results=(),
        require="valid",
        notes=tuple(notes),
        shard=f"{index + 1}/{count}" if count > 1 else None,
        plan=_digest([digest, *(module.name for module in chosen)]),
        allow=request.allow,
        audit=Audit(str(request.folder), checkpoint.reader.name, digest, their_path, request.strict),
    )


def _fingerprint(folder: Folder) -> list[object]:
    """Two checkpoints of one model and scheme have the same headers, so a few bytes count too."""
    listing = sorted(folder.listing, key=lambda stored: stored.name)
    sampled = listing[:: len(listing) // _SAMPLED_TENSORS + 1]
    starts = [stored.read_bytes(0, min(stored.size, _SAMPLED_BYTES)).tolist() for stored in sampled]
    return [*((stored.name, stored.dtype, stored.shape) for stored in listing), *starts]


def _digest(facts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(facts)).encode()).hexdigest()[:16]
