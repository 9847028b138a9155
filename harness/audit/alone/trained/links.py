"""Whether two weights that pass channels to each other still fit: v and o, or up and down.

A trained channel tends to write back the direction that it reads, or its opposite. So the signs of a row of the one
agree with those of a column of the other far more, or far less, than by chance. No smoothing or rotation changes that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from torch import Tensor

from ...checkpoint import Checkpoint
from ...files.names import fused_with, last_word
from ...files.wiring import Link
from ...flaws import Flaw
from ...weight import Weight
from .order import OF_ORDER
from .sample import RowSample
from .statistics import BEYOND_CHANCE, one_sidedness

_FITTING = 2 * BEYOND_CHANCE
"""Channels are not quite independent of each other."""
_CLEARLY = 3
_UPS = ("up_proj", "w3")


@dataclass(frozen=True)
class Pair:
    writer: RowSample
    reader: RowSample
    channels: Tensor
    """For each of the reader's columns, the writer's row that feeds it."""

    @cached_property
    def agreements(self) -> Tensor:
        """Of each row with each column, among the channels that both samples have. The diagonal has the true pairs."""
        rows = self.writer.rows
        columns = ((self.channels >= rows.start) & (self.channels < rows.stop)).nonzero()[: len(rows), 0]
        read = self.writer.values[self.channels[columns] - rows.start, : len(self.reader.rows)]
        return read.sign() @ self.reader.values[:, columns].sign()

    def fit(self) -> float:
        """How much more the true pairs agree or disagree than the others, in standard deviations."""
        squares = self.agreements.square()
        by_chance = squares.mean(dim=0) * squares.mean(dim=1) / squares.mean()
        excess = (squares.diagonal() / by_chance - 1).nan_to_num(0)
        return float(excess.sum()) / math.sqrt(2 * len(excess))

    def alignment(self) -> float:
        """How far the true pairs favour one sign, in standard deviations."""
        return one_sidedness(self.agreements.diagonal())


class Partners:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._flaws = lru_cache(maxsize=64)(self._flaws_of)

    def flaw(self, weight: Weight) -> Flaw | None:
        link = self._checkpoint.wiring.link_of(weight.module)
        flaw = self._flaws(link, weight.expert).get(weight.module) if link else None
        return flaw and replace(flaw, text=f"{weight.subject} {flaw.text}")

    def pair(self, link: Link, expert: int | None) -> Pair | None:
        writer, reader = self._weight(link.writer, expert), self._weight(link.reader, expert)
        if not writer or not reader or writer.shape[1] != reader.shape[0]:
            return None
        channels = self._checkpoint.wiring.channels(link, writer.shape[0], reader.shape[1])
        return (
            None if channels is None else Pair(RowSample.of(writer, int(channels[0])), RowSample.of(reader), channels)
        )

    def _flaws_of(self, link: Link, expert: int | None) -> dict[str, Flaw]:
        """By module."""
        pair = self.pair(link, expert)
        if not pair:
            return {}
        return self._swapped(link, pair) or _misordered(link, pair)

    def _swapped(self, link: Link, pair: Pair) -> dict[str, Flaw]:
        """Negating a row of up and its column of down changes nothing. So the gate cannot favour a sign of down's."""
        if last_word(link.writer) not in _UPS or (own := pair.alignment()) > BEYOND_CHANCE / 2:
            return {}
        name = fused_with(link.writer)[0]
        gate = self._weight(name, pair.writer.weight.expert)
        if not gate or gate.shape != pair.writer.weight.shape:
            return {}
        if (theirs := replace(pair, writer=RowSample.of(gate)).alignment()) < BEYOND_CHANCE:
            return {}
        text = (
            f"weight and that of {last_word(name)} are swapped: training aligns only this one's rows with the "
            f"columns of {last_word(link.reader)}, yet they agree by {own:.1f} standard deviations, and the "
            f"other's by {theirs:.1f}"
        )
        return {link.writer: self._checkpoint.folder.architecture.going_by_names(Flaw("swapped-modules", text))}

    def _weight(self, name: str, expert: int | None) -> Weight | None:
        module = self._checkpoint.modules.get(name)
        weights = self._checkpoint.read(module).weights if module else ()
        return next((weight for weight in weights if weight.expert == expert), None)


def _misordered(link: Link, pair: Pair) -> dict[str, Flaw]:
    if (declared := pair.fit()) > _FITTING:
        return {}
    others = ((other.fit(), flaw, names) for other, flaw, names in _misread(link, pair))
    best, flaw, names = max(others, key=lambda each: each[0], default=(declared, None, ()))
    if not flaw or best < max(_FITTING, _CLEARLY * declared):
        return {}
    proof = (
        f"the rows of {last_word(link.writer)} fit the columns of {last_word(link.reader)} by {max(declared, 0):.0f} "
        f"standard deviations, and by {best:.0f} once that is undone"
    )
    return dict.fromkeys(names, Flaw(flaw.id, f"{flaw.text}: {proof}"))


def _misread(link: Link, pair: Pair) -> Iterator[tuple[Pair, Flaw, tuple[str, ...]]]:
    """With either weight misread, or both alike."""
    readers = {flaw: other for other, flaw in pair.reader.misread(*OF_ORDER)}
    for writer, flaw in pair.writer.misread(*OF_ORDER):
        yield replace(pair, writer=writer), flaw, (link.writer,)
        if reader := readers.pop(flaw, None):
            yield replace(pair, reader=reader), flaw, (link.reader,)
            yield replace(pair, writer=writer, reader=reader), flaw, (link.writer, link.reader)
    for flaw, reader in readers.items():
        yield replace(pair, reader=reader), flaw, (link.reader,)
