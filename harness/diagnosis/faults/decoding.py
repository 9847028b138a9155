"""Why a decoder's values are wrong. Each suspect is a decoder with one defect."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....backends.spec import Quantized, Task
from ....backends.spec.formats import E4M3, E8M0, FLOAT32_MAX, INPUT_DTYPES
from ....reports.words import count
from ...judge import allowances
from ...judge.evidence import Evidence
from ...subjects.subject import Subject
from .. import Attribution, among, unless_it_fails, without_blocks
from ..impact import sample_of
from .rereading import misread_outputs

_Suspect = tuple[Attribution, Tensor]

_FEWEST_BLOCKS = 4
"""A factor, a table or an order can be fitted to any fewer."""


def blame_decoder(
    subject: Subject, task: Task, encoded: Quantized, decoded: Tensor, wrong: Tensor
) -> list[Attribution]:
    """`decoded` has one block per row, and `wrong` marks its elements."""
    left = wrong.any(dim=1).nonzero()[:, 0]
    found = []
    if len(left):
        with unless_it_fails():
            found = _all_over(subject, task, encoded, decoded, left)
            found = found or _block_by_block(task, encoded, decoded, wrong, left)
    for attribution in found:
        assert attribution.blocks is not None
        left = without_blocks(left, attribution.blocks)
    if len(left):
        text = "a decoded value must be its code times its scale; the cause is unexplained"
        found.append(Attribution("unexplained-decode", text, left))
    return found


def _all_over(subject: Subject, task: Task, encoded: Quantized, decoded: Tensor, wrong: Tensor) -> list[Attribution]:
    """A defect in every block is named if it gives the decoder's values in most of them, the wrong ones included.

    One that may be excused gets only the blocks in which it does.
    """
    blocks = sample_of(torch.arange(task.grid.count, device=wrong.device), task.grid.size)
    is_wrong = among(blocks, wrong)
    if int(is_wrong.sum()) < min(_FEWEST_BLOCKS, len(blocks)):
        return []
    for suspect, fits in _fits(subject, task, encoded, decoded, blocks):
        if fits.double().mean() >= 0.9 and fits[is_wrong].double().mean() >= 0.9:
            if suspect.id in subject.excused:
                alike = (fits for each, fits in _fits(subject, task, encoded, decoded, wrong) if each.id == suspect.id)
                wrong = wrong[torch.stack(list(alike)).any(dim=0)]
            return [suspect.of(wrong)]
    return []


def _fits(subject: Subject, task: Task, encoded: Quantized, decoded: Tensor, blocks: Tensor) -> Iterator[_Suspect]:
    """For each suspect, in which of the blocks it gives the decoder's values."""
    given = decoded[blocks].double()
    outside = ~task.grid.inside(blocks)
    for suspect, values in _general_suspects(subject, task, encoded, blocks, given):
        rounded = values.float().double()
        near = (given - values).abs() <= values.abs() * allowances.ROUNDING.limit + 2.0**-126
        yield suspect, (near | (given == rounded) | (given.isnan() & values.isnan()) | outside).all(dim=1)


def _general_suspects(
    subject: Subject, task: Task, encoded: Quantized, blocks: Tensor, given: Tensor
) -> Iterator[_Suspect]:
    recipe = task.recipe
    seen = Evidence.of(task, encoded)[blocks]
    codes = seen.steps
    scales = seen.scale_values
    tensor_scale = seen.tensor_amax / recipe.numerator if recipe.two_level else 1.0
    yield Attribution("missing-scale", "the decoder leaves out the block's scale"), codes * tensor_scale
    yield Attribution("inverse-scales", "the decoder divides by the block's scale"), codes / scales * tensor_scale
    if seen.zero_points is not None:
        yield Attribution("stored-zero-point", "the decoder leaves out the zero point"), seen.code_values * scales
    if recipe.two_level:
        yield Attribution("missing-scale", "the decoder leaves out the tensor's scale"), codes * scales
        yield Attribution("missing-scale", "the decoder leaves out both scales"), codes
        text = "the decoder divides by the tensor's scale: it takes the one that encodes for the one that decodes"
        yield Attribution("inverse-scales", text), codes * scales / tensor_scale
    if recipe.scale_format:
        text = "the decoder multiplies by the scale's byte, not by the scale that it encodes"
        yield Attribution("scale-byte-as-value", text), codes * seen.scales[:, None] * tensor_scale
    if recipe.blocking.flat and task.x.ndim > 1 and task.x.shape[-1] % task.grid.size:
        text = "the decoder finds each scale as if every row held whole blocks, which run on across rows"
        yield Attribution("decode-by-row", text), codes * _scales_by_row(task, encoded, blocks)
    for misreading, misread in misread_outputs(subject, task, encoded):
        text = f"the decoder misreads its input, as if the {misreading.text}"
        yield Attribution(misreading.cause, text), Evidence.of(task, misread)[blocks].decoded
    yield Attribution("sign", "the decoder's magnitudes are right and its signs are not"), seen.decoded.copysign(given)

    if task.grid.count < _FEWEST_BLOCKS:
        return
    ratios = given / seen.decoded
    if (usable := ratios.isfinite() & (ratios != 0)).any():
        factor = float(ratios[usable].median())
        text = f"the decoder's values are {factor:.4g} times what they should be"
        yield Attribution("scale-factor", text, shows={"": f"{factor:.3g}"}), seen.decoded * factor
    yield from _another_table(seen, given)
    yield from _other_blocks_scales(task, encoded, seen, given)


def _other_blocks_scales(task: Task, encoded: Quantized, seen: Evidence, given: Tensor) -> Iterator[_Suspect]:
    """Each block is decoded with the stored scale that is nearest to the one that its values imply."""
    stored = Evidence.of(task, encoded).units.unique()
    stored = stored[stored.isfinite()]
    implied = (given / seen.steps).nan_to_num(torch.nan, torch.nan, torch.nan).nanmedian(dim=1, keepdim=True).values
    if len(stored) > 1:
        nearest = stored[torch.bucketize(implied.nan_to_num(0), (stored[:-1] + stored[1:]) / 2)]
        text = "the decoder takes each block's scale from another block, as when it reads them at a wrong stride"
        yield Attribution("misplaced-scales", text), seen.steps * nearest.where(implied.isfinite(), implied)


def _scales_by_row(task: Task, encoded: Quantized, blocks: Tensor) -> Tensor:
    size = task.grid.size
    width = task.x.shape[-1]
    element = blocks[:, None] * size + torch.arange(size, device=blocks.device)
    index = element // width * (width // size) + element % width // size
    return encoded.scales[index.clamp(max=task.grid.count - 1)].double()


def _another_table(seen: Evidence, given: Tensor) -> Iterator[_Suspect]:
    """The value that the decoder gives each code, read off under the scales nearest to 1."""
    element = seen.recipe.element
    right = element.decode(torch.arange(len(element.values), device=given.device), torch.float64)
    table = right.clone()
    remoteness = seen.units.log2().abs().nan_to_num(torch.inf).expand_as(given)
    for code in seen.codes.unique().tolist():
        place = torch.where(seen.codes == code, remoteness, torch.inf).argmin()
        table[code] = (given / seen.units).flatten()[place]
    others = (~torch.isclose(table, right, allowances.ROUNDING.limit, 0, equal_nan=True)).nonzero()[:, 0].tolist()
    if others:
        first = others[0]
        text = (
            f"the decoder's table differs in {count(len(others), 'code')}: {first:#04x} gives {float(table[first]):.7g}"
        )
        found = Attribution("decode-table", f"{text}, not {float(right[first]):.7g}")
        yield found, table[seen.codes.long()] * seen.units


def _block_by_block(
    task: Task, encoded: Quantized, decoded: Tensor, wrong: Tensor, numbers: Tensor
) -> list[Attribution]:
    """A defect that needs rare values is named for the blocks where it gives the very same wrong ones."""
    given = decoded[numbers]
    right = ~wrong[numbers]
    unclaimed = torch.ones_like(numbers, dtype=torch.bool)
    found = []
    for suspect, values in _rare_suspects(Evidence.of(task, encoded)[numbers]):
        same = torch.isclose(values, given, allowances.ROUNDING.limit, 0, equal_nan=True)
        claimed = unclaimed & (same | right).all(dim=1)
        if claimed.any():
            unclaimed &= ~claimed
            found.append(suspect.of(numbers[claimed]))
    # Under a fault that nothing here describes, a few blocks fit by chance.
    return found if 2 * int(unclaimed.sum()) <= len(numbers) else []


def _rare_suspects(evidence: Evidence) -> Iterator[_Suspect]:
    recipe = evidence.recipe
    exact = evidence.decoded
    if recipe.scale_format is E8M0:
        shifted = (evidence.scales.int() << 23).view(torch.float32)[:, None]
        text = "scale byte 0 is read as 0.0 and byte 255 as Inf, not 2^-127 and NaN"
        yield Attribution("decode-e8m0", text), evidence.code_values.float() * shifted
    if recipe.scale_format is E4M3:
        scales = evidence.scale_values
        subnormal = evidence.scales[:, None] < 8
        unit = evidence.code_values * evidence.tensor_amax / recipe.numerator
        for how, misread in (("as zero", 0 * scales), ("as if they were normal", 2.0**-7 + scales / 2)):
            found = Attribution("subnormal-scale", f"the decoder reads subnormal scales {how}")
            yield found, (unit * torch.where(subnormal, misread, scales)).float()
    if recipe.two_level:
        early = torch.where(exact.abs() * recipe.numerator > FLOAT32_MAX, exact * torch.inf, exact)
        yield Attribution("decode-overflow", "amax is multiplied in before the division, and overflows"), early.float()
    for name in ("bf16", "fp16"):
        narrowed = exact.float().to(INPUT_DTYPES[name]).float()
        yield Attribution("decode-narrowed", f"values pass through {name}"), narrowed
