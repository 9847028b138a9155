"""The matrices of declared rotations: built, read from the checkpoint, or worked out from a weight."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...files.names import is_embedding, is_of_the_language_model, last_word
from ...formats.rotations import Rotation, is_orthogonal, matrix_in
from ...weight import Matrix
from ..changes import Turn
from ..match import misfit_of
from ..model import Original
from ..rows import OriginalRows

_SAMPLES = 4
"""How many times its size in vectors a matrix is worked out from, at the least."""
_MOST_TRIED = 3


class Turns:
    def __init__(self, original: Original, as_it_reads: Callable[[Matrix], OriginalRows | None]) -> None:
        """`as_it_reads` gives what a matrix should hold before any change to its outputs."""
        self._checkpoint = original.checkpoint
        self._rotations = original.checkpoint.reader.rotations
        self._as_it_reads = as_it_reads
        self._known: dict[tuple[str, int], Turn | None] = {}
        self._one_at_a_time = threading.RLock()

    def running(self, name: str, location: str, width: int) -> list[Turn]:
        """Those that the model applies to a module's input, or to its output."""
        turns = (self._turn(rotation, name, width) for rotation in self._rotations.at(name, location))
        return list(filter(None, turns))

    def of_the_stream(self, name: str, width: int) -> list[Turn]:
        """Those of the residual stream that a module writes or reads. Norms commute only with orthogonal ones."""
        if not self._rotations or not self._embedding or not is_of_the_language_model(name):
            return []
        shape = self._checkpoint.shape_of(self._embedding)
        turns = self._folded(self._embedding, width) if shape and shape[1] == width else []
        return [turn for turn in turns if turn.is_orthogonal]

    def of_values(self, name: str) -> list[Turn]:
        """Attention commutes with one that stays within each head."""
        shape = self._checkpoint.shape_of(name) if self._rotations and last_word(name) == "v_proj" else None
        head = self._checkpoint.folder.architecture.head_dim
        return [turn for turn in self._folded(name, shape[0]) if not head % turn.block] if shape else []

    def with_or_without_means(self, embedding: Matrix, source: OriginalRows) -> OriginalRows:
        """llm-compressor takes each token's mean out before it rotates the stream."""
        return min(source, replace(source, centered=True), key=lambda each: misfit_of(embedding, each))

    @cached_property
    def _embedding(self) -> str | None:
        return next(filter(is_embedding, self._checkpoint.modules), None)

    def _folded(self, name: str, width: int) -> list[Turn]:
        """Those of a module's outputs that no running one takes back."""
        running = [rotation.scheme for rotation in self._rotations.at(name, "output")]
        folded = (each for each in self._rotations.at(name, "weight_output") if each.scheme not in running)
        return list(filter(None, (self._turn(rotation, name, width) for rotation in folded)))

    def _turn(self, rotation: Rotation, name: str, width: int) -> Turn | None:
        """A matrix counts as unknown while it is being worked out, which no other thread may see."""
        with self._one_at_a_time:
            return self._known_turn(rotation, name, width)

    def _known_turn(self, rotation: Rotation, name: str, width: int) -> Turn | None:
        size = rotation.block or width
        if size < 1 or width % size:
            return None
        stored = self._rotations.stored_for(rotation, name, size)
        key = stored.name if stored else rotation.scheme, size
        if key not in self._known:
            if len(self._known) > 8:  # Each layer may store a large one of its own.
                modules = self._checkpoint.modules
                self._known = {each: turn for each, turn in self._known.items() if each[0] not in modules}
            self._known[key] = None
            if stored:
                self._known[key] = Turn(size, rotation.scheme, matrix_in(stored, rotation), rotation.is_hadamard)
            elif rotation.is_plain and size.bit_count() == 1:
                self._known[key] = Turn(size, rotation.scheme)
            elif rotation.location == "weight_output":
                self._known[key] = self._worked_out(rotation, size)
        turn = self._known[key]
        return turn.inverse if turn and rotation.inverse else turn

    def _worked_out(self, rotation: Rotation, size: int) -> Turn | None:
        """A random matrix that was only folded in is not stored. One weight gives it, and the others test it."""
        names = (name for name in self._checkpoint.modules if is_embedding(name) or last_word(name) == "v_proj")
        for name in [name for name in names if rotation in self._rotations.at(name, rotation.location)][:_MOST_TRIED]:
            for matrix in self._checkpoint.matrices(name):
                found = self._least_squares(matrix, size)
                if found is not None and rotation.is_hadamard:
                    # Taking out the means leaves nothing of a column of ones.
                    found = (found + 0.05 / math.sqrt(size)).sign_().div_(math.sqrt(size))
                if found is not None and (not rotation.is_hadamard or is_orthogonal(found)):
                    turn = Turn(size, rotation.scheme, found, rotation.is_hadamard)
                    return turn.inverse if rotation.inverse else turn
        return None

    def _least_squares(self, matrix: Matrix, size: int) -> Tensor | None:
        source = self._as_it_reads(matrix)
        if source is None or matrix.shape[is_embedding(matrix.module)] % size:
            return None
        squares, products = torch.zeros(size, size), torch.zeros(size, size)
        vectors = 0
        for before, after in _outputs(matrix, source):
            before, after = before.reshape(-1, size), after.reshape(-1, size)
            squares.addmm_(before.T, before)
            products.addmm_(before.T, after)
            vectors += len(before)
            if vectors >= max(_SAMPLES * size, 4096):
                break
        squares.diagonal().add_(squares.diagonal().mean() * 1e-7)
        solution, failed = torch.linalg.solve_ex(squares, products)
        return None if failed else solution


def _outputs(matrix: Matrix, source: OriginalRows) -> Iterator[tuple[Tensor, Tensor]]:
    """Vectors of its outputs, before and after the rotation."""
    if is_embedding(matrix.module):
        yield from ((source.read(rows).float(), matrix.values(rows)) for rows in matrix.runs())
    else:
        rows = range(matrix.shape[0])
        yield source.read(rows).float().T, matrix.values(rows).T
