"""Output that is right but for how it is laid out, or right for a neighbouring recipe."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...backends.native import layouts
from ...backends.protocol import Quantized, Task
from ..judge import Evidence, judge_blocks
from ..judge.scales import scale_values
from . import Attribution
from .observation import Observation
from .profile import Profile, is_valid_for


def layout_slip(task: Task, output: Quantized, wrong: torch.Tensor) -> Attribution | None:
    """The rearrangement, if any, that leaves at most a tenth as many blocks wrong."""
    for cause, text, mended in _rearrangements(task, output):
        if int(judge_blocks(Evidence.of(task, mended)).count_nonzero()) <= len(wrong) // 10:
            return Attribution(cause, text, wrong)
    return None


def _rearrangements(task: Task, output: Quantized) -> Iterator[tuple[str, str, Quantized]]:
    grid, recipe, scales = task.grid, task.recipe, output.scales
    codes = output.codes.reshape(grid.rows, grid.columns)

    def with_codes(changed: torch.Tensor) -> Quantized:
        return replace(output, codes=changed.reshape(grid.shape))

    if recipe.element.bits == 4:
        swapped = layouts.unpack(layouts.pack(codes, "low"), "high")[:, : grid.columns]
        yield (
            "nibble-order",
            "the two codes of each byte look swapped: the nibble order is reversed",
            with_codes(swapped),
        )
        if grid.block_rows == 1 and not grid.ragged:
            halves = codes.reshape(-1, grid.size // 2, 2).transpose(1, 2)
            yield "nibble-order", "each byte looks to pair element j with j + half a block", with_codes(halves)
    if min(grid.rows, grid.columns) > 1:
        yield "transposed-codes", "the codes look transposed", with_codes(codes.reshape(grid.columns, grid.rows).T)

    if scales.ndim == 2 and scales.numel() > 1:
        rows, across = scales.shape
        for layout in ("128x4", "8x4"):
            if layouts.padded_shape(rows, across, layout) == (rows, across):
                text = f"these scales look {layout}-swizzled; if that is meant, declare scales={layout}"
                yield "swizzled-scales", text, replace(output, scales=layouts.restore(scales, rows, across, layout))
                text = f"these scales look row-major, not {layout}-swizzled as declared"
                yield (
                    "unswizzled-scales",
                    text,
                    replace(output, scales=layouts.arrange(scales, layout).view(rows, across)),
                )
        text = "these scales look transposed; if that is meant, declare scales=transposed"
        yield "transposed-scales", text, replace(output, scales=layouts.restore(scales, rows, across, "transposed"))
        text = "these scales look row-major, not transposed as declared"
        yield "transposed-scales", text, replace(output, scales=scales.T.reshape(rows, across))
    for step in (1, -1) * (scales.numel() > 8):
        text = "each scale looks stored in the place of its neighbour's"
        yield "shifted-scales", text, replace(output, scales=scales.flatten().roll(step).view(scales.shape))
    text = "these scales look inverted: they encode where they should decode"
    if recipe.scale_format is None:
        yield (
            "inverse-scales",
            f"{text}; if that is meant, declare inverse=true",
            replace(output, scales=scales.reciprocal()),
        )
    elif recipe.scheme == "mx":
        yield "inverse-scales", text, replace(output, scales=254 - scales)
        for bias in (126, 128, 0):
            text = f"the scale bytes look biased by {bias}, not by 127"
            yield "scale-bias", text, replace(output, scales=scales + (127 - bias) % 256)


def other_recipe(profile: Profile, task: Task, output: Quantized, wrong: torch.Tensor) -> Attribution | None:
    """A recipe, one option away, under which this output is valid, and so is the backend's on the probes."""
    for recipe in task.recipe.siblings():
        if is_valid_for(recipe, task, output):
            # Being let through by one of the judge's allowances is not enough: most scales must be the rule's own.
            seen = Observation.of(replace(task, recipe=recipe), output, wrong)
            given, own = (scale_values(recipe, side.evidence.scales) for side in (seen, seen.redone({})))
            if torch.isclose(given, own, atol=0).double().mean() >= 0.5 and profile.is_valid_for(recipe):
                text = f"the output fits {recipe} exactly; if that is meant, say so in --recipe"
                return Attribution("other-recipe", text, wrong)
    return None
