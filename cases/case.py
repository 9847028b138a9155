"""A case: a short id that, with a recipe, stands for the same bits everywhere."""

import math
import re
from dataclasses import dataclass

import torch

from ..backends.errors import UsageError, choose
from ..backends.spec import Recipe, Task
from ..backends.spec.formats import INPUT_DTYPES
from ..backends.spec.grid import Grid, ceil_div
from ..backends.spec.task import expert_tokens
from ..backends.spec.transforms import TRANSFORMS
from . import sweep
from .canvas import Canvas, power_of_two
from .families import CASE_FAMILIES
from .fused import with_transform_input
from .models import MODEL_FAMILIES, draw_as_in_a_model, expert_count, tokens_by_expert
from .operands import input_shape, with_operands
from .plain import PLAIN, draw_plain
from .source import SMALL_INPUT, NoInput, Source
from .stream import Stream

_CLASSIC = "classic"  # The one family that depends on torch's generator, and so on the device.
_EVERY_CODE = "every-code"

_STRESSING = tuple(transform.stressed_by for transform in TRANSFORMS.values())
"""These start as normal values, which `fused.py` then makes hard for the transform."""

FAMILY_NAMES = (*PLAIN, *MODEL_FAMILIES, *CASE_FAMILIES, *_STRESSING, _CLASSIC, _EVERY_CODE, "exhaustive")
NON_FINITE = ("nan", "inf")

_ORDINARY = (*PLAIN, *MODEL_FAMILIES, "heavy-tails", "rows", _CLASSIC)
_EXTREME = ("largest", "smallest", *NON_FINITE)

MOST_ELEMENTS = 2**32
"""In any input."""
_MOST_HARD_ELEMENTS = 2**26
"""The families that aim at faults are drawn in float64 on the CPU, at about 60 bytes an element."""
_MOST_AXES = 8
_LONGEST_ID = 1000
_LARGEST_ALIGNMENT = 4096


@dataclass(frozen=True)
class Case(Source):
    """Its id is `family/shape/dtype/seed`, then any of `/tokens=1+0+2` (units of 128), `/layout=` and `/align=`."""

    family: str
    shape: tuple[int, ...]
    dtype: str
    seed: int
    tokens: tuple[int, ...] | None = None
    layout: str | None = None
    alignment: int | None = None

    @property
    def id(self) -> str:
        tokens = self.tokens and "+".join(map(str, self.tokens))
        extras = {"tokens": tokens, "layout": self.layout, "align": self.alignment}
        parts = (self.family, "x".join(map(str, self.shape)), self.dtype, self.seed)
        return "/".join((*map(str, parts), *(f"{key}={value}" for key, value in extras.items() if value)))

    @property
    def reach(self) -> str:
        if self.family in _ORDINARY and math.prod(self.shape):
            return "ordinary"
        return "extreme" if self.family in _EXTREME else "edge"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_small(self) -> bool:
        return self.elements <= SMALL_INPUT

    @property
    def is_from_a_model(self) -> bool:
        return self.family in MODEL_FAMILIES

    @property
    def for_decoders(self) -> bool:
        return self.family == _EVERY_CODE

    @property
    def follows_from_id(self) -> bool:
        return self.family != _CLASSIC

    def model_shape(self, recipe: Recipe) -> tuple[int, ...]:
        if not self.is_from_a_model:
            return ()
        *leading, columns = input_shape(recipe, self.shape)
        rows = math.prod(leading)
        if recipe.experts == "masked":
            return rows, columns, leading[0]
        return rows, columns, expert_count(rows) if recipe.experts or recipe.by_expert else 1

    @staticmethod
    def parse(text: str) -> "Case":
        if len(text) > _LONGEST_ID:
            raise UsageError(f"a case id is longer than the limit of {_LONGEST_ID:,} characters")
        found = re.fullmatch(r"([\w-]+)/(\d+(?:x\d+)*)/(\w+)/(\d+)((?:/\w+=[\w+]+)*)", text.strip().lower(), re.ASCII)
        if not found:
            raise UsageError(f"{text!r} is not a case id: expected family/shape/dtype/seed, as in ties/128x256/bf16/0")
        pairs = (extra.split("=") for extra in found[5].split("/")[1:])
        extras = {choose(key, ("tokens", "layout", "align"), "case option"): value for key, value in pairs}
        if not re.fullmatch(r"\d+(\+\d+)*,[1-9]\d*", f"{extras.get('tokens', 0)},{extras.get('align', 1)}"):
            raise UsageError(f"case {text}: tokens and align take whole numbers, as in tokens=1+0+2 and align=64")
        case = Case(
            choose(found[1], FAMILY_NAMES, "case family"),
            tuple(map(int, found[2].split("x"))),
            choose(found[3], (*INPUT_DTYPES, "e4m3"), "dtype"),
            int(found[4]),
            tuple(map(int, extras["tokens"].split("+"))) if "tokens" in extras else None,
            choose(extras["layout"], ("linear", "128x4", "8x4"), "layout") if "layout" in extras else None,
            int(extras["align"]) if "align" in extras else None,
        )
        if broken := case._broken_limit():
            raise UsageError(f"case {text}: the limit is {broken}")
        if case.tokens and 128 * sum(case.tokens) != case.shape[0]:
            raise UsageError(f"case {text}: the tokens add up to {128 * sum(case.tokens)} rows, not {case.shape[0]}")
        if case.dtype == "e4m3" and len(case.shape) != 2:
            raise UsageError(f"case {text}: E4M3 input must be a matrix")
        return case

    def _broken_limit(self) -> str | None:
        most = _MOST_HARD_ELEMENTS if self.family in (*CASE_FAMILIES, _EVERY_CODE) else MOST_ELEMENTS
        if math.prod(max(length, 1) for length in self.shape) > most:
            return f"2^{most.bit_length() - 1} elements for the family {self.family}"
        if len(self.shape) > _MOST_AXES:
            return f"{_MOST_AXES} axes"
        if self.seed >= 2**63:
            return "a seed below 2^63"
        if (self.alignment or 0) > _LARGEST_ALIGNMENT:
            return f"align={_LARGEST_ALIGNMENT}"
        return None

    def task(self, recipe: Recipe, device: str) -> Task:
        stream = Stream(f"{self.family}/{self.seed}")
        if self.dtype != "e4m3":
            x = self._values(recipe, stream, torch.device(device))
            input_scales = None
        elif recipe.by_expert:
            x, input_scales = self._fp8_input(stream, device)
        else:
            raise NoInput("E4M3 input is for fp8-experts only")
        units = self.tokens
        if not units and self.is_from_a_model and recipe.by_expert:
            units = tokens_by_expert(self.shape[0] // 128)
        tokens = expert_tokens(recipe, self.shape, units)
        task = Task(recipe, x, tokens, input_scales, self.layout, self.alignment)
        if recipe.transform:
            if x.numel() > _MOST_HARD_ELEMENTS:
                raise NoInput("a case for a fused kernel has at most 2^26 elements")
            task = with_transform_input(task, self.family, self.seed)
        return with_operands(task, self.family, self.seed)

    def _values(self, recipe: Recipe, stream: Stream, device: torch.device) -> torch.Tensor:
        dtype = INPUT_DTYPES[self.dtype]
        shape = input_shape(recipe, self.shape)
        if self.family == _CLASSIC:
            generator = torch.Generator(device).manual_seed(self.seed)
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)
        if self.family == "exhaustive":
            return sweep.draw(recipe, shape, self.dtype, self.seed, device)
        if self.is_from_a_model and math.prod(shape):
            return draw_as_in_a_model(self.family, torch.empty(shape, dtype=dtype, device=device), stream)
        if self.family not in CASE_FAMILIES or math.prod(shape) == 0:
            return draw_plain(self.family, torch.empty(shape, dtype=dtype, device=device), stream)
        grid = Grid.of(recipe, shape)
        canvas = Canvas(recipe, grid, dtype, self.seed, stream)
        return grid.join(canvas.finish(CASE_FAMILIES[self.family](canvas))).to(device)

    def _fp8_input(self, stream: Stream, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Any finite E4M3 codes, and 1x128 scales of either sign."""
        codes = torch.empty(self.shape, dtype=torch.uint8, device=device)
        stream.fill(codes, lambda words: (words >> 8) % 127 + (words & 128))
        grid = (self.shape[0], ceil_div(self.shape[1], 128))
        scales = stream.uniform(*grid, low=1, high=2) * power_of_two(stream.integers(*grid, low=-8, high=1))
        return codes.view(torch.float8_e4m3fn), (scales * stream.signs(*grid)).float().to(device)
