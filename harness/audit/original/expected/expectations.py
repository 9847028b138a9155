"""What each matrix must hold for the checkpoint to compute what the original does.

A smoothing or a rotation changes a signal between two modules. Each signal's change is read from one place: a norm, a
`pre_quant_scale`, the config, or a fit that serves both its ends. Every weight that writes or reads the signal is then
held to that same change, so a change that does not cancel leaves some weight that does not match.
"""

from dataclasses import replace

import torch

from ...files.names import is_embedding
from ...weight import Matrix
from ..changes import Change, Scale, Turn
from ..model import Original
from ..rows import OriginalRows
from .links import Links
from .norms import Norms
from .turns import Turns


class Expectations:
    def __init__(self, original: Original, device: str) -> None:
        self.original = original
        self.turns = Turns(original, self._as_it_reads)
        self.norms = Norms(original, self._under_gain)
        self.links = Links(original, self._under_link, device)
        self._checkpoint = original.checkpoint

    def source(self, matrix: Matrix, found: OriginalRows | None = None) -> OriginalRows | None:
        """`found` stands for the matrix's own rows in the original."""
        return self._changed(matrix, self._before(matrix), self.links.scale_of(matrix), found)

    def bias(self, matrix: Matrix) -> OriginalRows | None:
        found = self.original.bias(matrix)
        outputs = self._outputs(matrix, self.links.scale_of(matrix))
        return found and replace(found, row_changes=outputs if found.shape[0] == self._sides(matrix)[0] else ())

    def _as_it_reads(self, matrix: Matrix) -> OriginalRows | None:
        """With no change to its outputs."""
        return self._changed(matrix, self._before(matrix), reads_only=True)

    def _under_gain(self, matrix: Matrix, gain: torch.Tensor) -> OriginalRows | None:
        """If the norm before it had this gain."""
        return self._changed(matrix, self._before(matrix, gain), reads_only=self._writes_a_link(matrix))

    def _under_link(self, matrix: Matrix, scale: Scale | None) -> OriginalRows | None:
        return self._changed(matrix, self._before(matrix), scale)

    def _changed(
        self,
        matrix: Matrix,
        before: tuple[Change, ...],
        linked: Scale | None = None,
        found: OriginalRows | None = None,
        reads_only: bool = False,
    ) -> OriginalRows | None:
        found = found or self.original.source(matrix)
        if found is None:
            return None
        inputs = (*before, *self._inputs(matrix, linked))
        outputs = () if reads_only else self._outputs(matrix, linked)
        is_turned = found.transposed or is_embedding(matrix.module)  # It then has a row for each input.
        rows, columns = (inputs, outputs) if is_turned else (outputs, inputs)
        source = replace(found, row_changes=rows, column_changes=columns)
        if is_embedding(matrix.module) and source.is_rotated:
            return self.turns.with_or_without_means(matrix, source)
        idle = [change.factors == 0 for change in inputs[-1:] if isinstance(change, Scale) and not is_turned]
        return replace(source, idle=idle[0]) if idle and idle[0].any() else source

    def _before(self, matrix: Matrix, gain: torch.Tensor | None = None) -> tuple[Change, ...]:
        """What a norm, and a rotation of the residual stream before it, ask of the weights that read it."""
        norm = self._checkpoint.wiring.norm_before(matrix.module)
        theirs = self.norms.original_gain(norm) if norm else None
        if norm is None or theirs is None or len(theirs) != self._sides(matrix)[1]:
            return ()
        ours = self.norms.gain(norm) if gain is None else gain
        stream = tuple(turn.for_readers for turn in self.turns.of_the_stream(norm, len(theirs)))
        uncertainty = self.norms.uncertainty(norm, ours)
        if stream:
            return Scale(theirs, norm), *stream, Scale(ours.reciprocal().nan_to_num(0, 0, 0), norm, uncertainty)
        return () if torch.equal(ours, theirs) else (Scale((theirs / ours).nan_to_num(0, 0, 0), norm, uncertainty),)

    def _inputs(self, matrix: Matrix, linked: Scale | None) -> tuple[Change, ...]:
        name = matrix.module
        width = self._sides(matrix)[1]
        changes: list[Change] = []
        link = self._checkpoint.wiring.link_of(name)
        if link and link.reader == name:
            changes += [turn.for_readers for turn in self.turns.of_values(link.writer)]
            changes += [linked] if linked else []
        if (found := self._checkpoint.reader.input_factors(name)) and len(found.factors) == width:
            changes.append(Scale(found.factors.reciprocal(), found.origin))
        running: list[Turn] = self.turns.running(name, "input", width)[::-1]  # The last scheme's hook comes first.
        return (*changes, *(turn.for_readers for turn in running))

    def _outputs(self, matrix: Matrix, linked: Scale | None) -> tuple[Change, ...]:
        name = matrix.module
        width = self._sides(matrix)[0]
        changes: list[Change] = []
        if self._checkpoint.wiring.writes_the_stream(name):
            changes += self.turns.of_the_stream(name, width)
        if self._writes_a_link(matrix):
            changes += [*self.turns.of_values(name), *([linked] if linked else [])]
        return (*changes, *(turn.inverse for turn in self.turns.running(name, "output", width)[::-1]))

    def _writes_a_link(self, matrix: Matrix) -> bool:
        link = self._checkpoint.wiring.link_of(matrix.module)
        return bool(link and link.writer == matrix.module)

    def _sides(self, matrix: Matrix) -> tuple[int, int]:
        """How many outputs and inputs it has."""
        rows, columns = matrix.shape
        is_turned = is_embedding(matrix.module) or self.original.is_turned(matrix.module)
        return (columns, rows) if is_turned else (rows, columns)
