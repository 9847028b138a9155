"""How the tensors that are not quantized stand to the original's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....backends.spec.formats import raw_bits
from ....reports.model import Closeness, Verdict
from ..files.folder import StoredModule
from ..files.names import is_embedding, is_head, is_norm, is_router
from ..files.tensors import FLOATS, Stored, StoredMatrix
from ..flaws import Comparison, Flaw
from ..weight import Matrix, PlainWeight, Weight
from .accounting import is_rebuilt
from .changes import Scale
from .expected.expectations import Expectations
from .match import relative, squares
from .model import Original
from .rows import ROUNDINGS, OriginalRows

_OF_QUANTIZERS = ("_scale", "_zero_point", "amax", "k_bias", "v_bias")
_CONVERTERS_ROUNDINGS = 2**-18


def plain_comparisons(module: StoredModule, expectations: Expectations) -> Iterator[Comparison]:
    original = expectations.original
    theirs = original.module(module.name)
    matrices = original.checkpoint.matrices(module.name)
    for role, stored in () if module.scales_an_activation else module.tensors.items():
        other = theirs.tensors.get(role) if theirs else None
        is_the_quantizers = module.is_quantized and role != "bias" and (not other or role == "weight")
        if is_the_quantizers or is_rebuilt(stored):
            continue
        if is_norm(module.name) and other and expectations.norms.original_gain(module.name) is not None:
            yield _of_norm(module, role, other, expectations)
        elif role == "weight" and matrices and stored.dtype in FLOATS:
            yield from (_of_matrix(matrix, expectations) for matrix in matrices)
        elif role == "bias" and matrices and (comparisons := _of_biases(stored, matrices, expectations)):
            yield from comparisons
        elif other and original.converter and stored.count == other.count:
            yield _of_converted(role, stored, original.converter.vector(role, other.read()))
        elif (factors := original.rope_factors.get(module.name)) is not None:
            yield _of_converted(role, stored, factors)
        elif other:
            yield _of_tensor(role, stored, other, original.checkpoint.folder.architecture.is_of_mlx)
        elif not role.endswith(_OF_QUANTIZERS) and not (role == "bias" and not stored.read().any()):
            text = f"the original has no such {role}, so nothing shows that it is right"
            yield Comparison(flaws=(Flaw("no-original", text),))


def _of_tensor(role: str, ours: Stored, theirs: Stored, is_of_mlx: bool) -> Comparison:
    if is_of_mlx and len(ours.shape) > 2 and ours.shape == (theirs.shape[0], *theirs.shape[2:], theirs.shape[1]):
        channels_last = theirs.read().view(theirs.shape).movedim(1, -1).flatten()
        return _of_pieces(role, lambda: [(ours.read(), channels_last)])
    if [side for side in ours.shape if side > 1] != [side for side in theirs.shape if side > 1]:
        text = f"{role} is {list(ours.shape)}, and the original's is {list(theirs.shape)}"
        return Comparison(flaws=(Flaw("wrong-shape", text),))
    if ours.dtype != theirs.dtype and "F8" in ours.dtype + theirs.dtype:
        return Comparison(flaws=(Flaw("wrong-dtype", f"{role} is {ours.dtype}, and the original's is {theirs.dtype}"),))
    return _of_pieces(role, lambda: ((ours.read(piece), theirs.read(piece)) for piece in ours.pieces()))


def _of_converted(role: str, ours: Stored, expected: Tensor) -> Comparison:
    """A converter computes some tensors in float32, whose functions differ from machine to machine."""
    if ours.count != len(expected) or ours.dtype not in FLOATS:
        text = f"{role} has {ours.count:,} elements in {ours.dtype}, where the original gives {len(expected):,} floats"
        return Comparison(flaws=(Flaw("wrong-shape", text),))
    values = ours.read().float()
    is_the_same = (values - expected).abs() <= expected.abs() * _CONVERTERS_ROUNDINGS
    return _of_pieces(role, lambda: [(values, torch.where(is_the_same, values, expected.float()))])


def _of_pieces(role: str, read: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> Comparison:
    """Floats may have been cast to a narrower dtype, and back. Only a tensor that has other bits is read twice."""
    if all(ours.dtype == theirs.dtype and np.array_equal(_bits_of(ours), _bits_of(theirs)) for ours, theirs in read()):
        return Comparison(Closeness.UNCHANGED, "unchanged", error=0.0)
    errors = sizes = 0.0
    differing = total = 0
    is_blank = True
    for ours, theirs in read():
        are_floats = ours.is_floating_point() and theirs.is_floating_point()
        held_as = (ours.dtype, torch.bfloat16, torch.float16) if are_floats else ()
        total += ours.numel()
        sizes += squares(theirs.nan_to_num(0, 0, 0))
        is_blank = is_blank and not ours.any()
        if not any(torch.equal(ours, theirs.to(dtype).to(ours.dtype)) for dtype in held_as):
            marks = ours != theirs.to(ours.dtype) if are_floats else ours.double() != theirs.double()
            differing += int(marks.sum())
            errors += squares((ours.double() - theirs.double())[marks])
    if not differing:
        return Comparison(Closeness.UNCHANGED, "unchanged", error=0.0)
    error = relative(errors, sizes)
    if is_blank:
        return _changed(Flaw("zeroed-tensor", f"{role} is zero throughout, and the original's is not"), error)
    text = f"{role} does not match the original's: {differing:,} of its {total:,} elements differ"
    return _changed(Flaw("unexplained-distance", f"{text}, and its relative error is {error:.3g}"), error)


def _bits_of(values: Tensor) -> np.ndarray:
    return raw_bits(values).numpy()


def _changed(flaw: Flaw, error: float) -> Comparison:
    return Comparison(Closeness.CHANGED, "changed", (flaw,), error)


def _of_matrix(matrix: Matrix, expectations: Expectations) -> Comparison:
    source = expectations.source(matrix)
    if source is None:
        return Comparison(flaws=(expectations.original.why_no_source(matrix),))
    comparison = _against("weight", matrix, source)
    if comparison.flaws and is_embedding(matrix.module) and _is_the_quantized_head(matrix, expectations.original):
        return Comparison(
            Closeness.NEAREST, "the values of the quantized head, to which it was tied", error=comparison.error
        )
    return comparison


def _is_the_quantized_head(embedding: Matrix, original: Original) -> bool:
    """Quark rounds a tied head in place. The head is compared in its own right."""
    checkpoint = original.checkpoint
    heads = (each for name in filter(is_head, checkpoint.modules) for each in checkpoint.matrices(name))
    head = next((each for each in heads if isinstance(each, Weight) and each.shape == embedding.shape), None)
    if head is None or original.has_a_head_of_its_own:
        return False
    return all(torch.allclose(embedding.values(rows), head.values(rows), ROUNDINGS, 0) for rows in head.runs())


def _of_biases(stored: Stored, matrices: Iterable[Matrix], expectations: Expectations) -> list[Comparison]:
    """One for each matrix, or none if the original's has another size."""
    sources = [(matrix, source) for matrix in matrices if (source := expectations.bias(matrix))]
    if not sources or stored.dtype not in FLOATS or stored.shape[-1:] != sources[0][1].shape[:1]:
        return []
    rows = stored.shape[-1]
    if stored.count != len(sources) * rows:
        return []
    columns = (PlainWeight(each.module, StoredMatrix(stored, rows, 1, each.expert or 0)) for each, _ in sources)
    return [_against("bias", column, source) for column, (_, source) in zip(columns, sources, strict=True)]


def _against(role: str, matrix: Matrix, source: OriginalRows) -> Comparison:
    assert isinstance(matrix, PlainWeight)
    role = role if matrix.expert is None else f"expert {matrix.expert}'s {role}"
    if source.is_exact:
        return _of_pieces(role, lambda: ((matrix.stored.read(rows), source.read(rows)) for rows in matrix.runs()))
    errors = sizes = uncertainties = 0.0
    fits = True
    for rows in matrix.runs():
        expected = source.expected_of(matrix, rows)
        differences = matrix.values(rows) - expected
        errors += squares(differences)
        sizes += squares(expected)
        # fp16 rounds the smallest values to a fixed step.
        uncertainty = source.uncertainty(expected, rows) + 2**-24
        uncertainties += squares(uncertainty)
        fits = fits and bool((differences.abs() <= 4 * uncertainty).all())
    error = relative(errors, sizes)
    if fits and errors <= uncertainties / 4:
        return Comparison(source.closeness, source.changes_in_words, error=error)
    if _against(role, matrix, source.unchanged).closeness is Closeness.UNCHANGED:
        flaw = unchanged_flaw(role, source)
        harm = ", so tokens go to other experts" if is_router(matrix.module) else ""
        return _changed(replace(flaw, text=flaw.text + harm), error)
    text = f"{role} does not match the original's, once that is {source.changes_in_words}"
    return _changed(Flaw("unexplained-distance", f"{text}: its relative error is {error:.3g}"), error)


def unchanged_flaw(subject: str, source: OriginalRows) -> Flaw:
    text = f"{subject} is the original's as it was, where the rest of the model needs it {source.changes_in_words}"
    return Flaw("uncancelled-rotation", text) if source.is_rotated else Flaw("uncancelled-smoothing", text)


def _of_norm(module: StoredModule, role: str, theirs: Stored, expectations: Expectations) -> Comparison:
    name = module.name
    norms = expectations.norms
    checkpoint = expectations.original.checkpoint
    ours = module.tensors[role]
    gain = norms.original_gain(name)
    assert gain is not None
    has_readers = bool(checkpoint.wiring.readers_of(name))
    is_in_the_way = role == "bias" or (not has_readers and len(gain.unique()) > 1)
    if is_in_the_way and expectations.turns.of_the_stream(name, len(gain)):
        text = "the residual stream is rotated, and no weight can cancel what this norm does to it"
        return Comparison(flaws=(Flaw("uncancelled-rotation", text),))
    if has_readers and norms.is_smoothed(name):
        if role == "weight":
            return Comparison(Closeness.SMOOTHED, "its factors went into the weights that read it")
        if ours.shape == theirs.shape == gain.shape:
            smoothed = norms.gain(name)
            factors = Scale((smoothed / gain).nan_to_num(1, 1, 1), name, norms.uncertainty(name, smoothed))
            column = StoredMatrix(theirs, len(gain), 1), range(len(gain))
            source = OriginalRows((column,), theirs.read_as, row_changes=(factors,))
            return _against(role, PlainWeight(name, StoredMatrix(ours, len(gain), 1)), source)
    if role == "weight" and norms.is_unchanged(name):
        return Comparison(Closeness.UNCHANGED, "unchanged", error=0.0)
    comparison = _of_tensor(role, ours, theirs, is_of_mlx=False)
    if role != "weight":
        return comparison
    return _with_cause(comparison, checkpoint.folder.gain_of(name), gain, has_readers)


def _with_cause(comparison: Comparison, ours: Tensor | None, theirs: Tensor, has_readers: bool) -> Comparison:
    """For a norm that has changed."""
    assert ours is not None
    for offset, word, formula in ((1, "plus", "w - 1"), (-1, "minus", "1 + w")):
        if ((ours - offset - theirs).abs() <= (ours.abs() + theirs.abs() + 1) * 2**-8).all():
            text = f"its gain is the original's {word} 1, as if it were stored for a loader"
            flaw = Flaw("norm-offset", f"{text} that multiplies by {formula}")
            return _changed(flaw, relative(squares(ours - theirs), squares(theirs)))
    if has_readers and comparison.flaws and comparison.flaws[0].id == "unexplained-distance":
        text = f"{comparison.flaws[0].text}. The weights that read it do not make up for that"
        return replace(comparison, flaws=(replace(comparison.flaws[0], text=text, verdict=Verdict.WRONG),))
    return comparison
