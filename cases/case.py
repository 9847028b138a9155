"""A case: a short id that, with a recipe, stands for the same bits everywhere."""

import math
import re
from dataclasses import dataclass
from typing import Protocol

import torch

from ..backends.errors import UsageError, choose
from ..backends.protocol import Task
from ..backends.spec.formats import INPUT_DTYPES
from ..backends.spec.grid import Grid, ceil_div
from ..backends.spec.recipes import Recipe
from . import sweep
from .canvas import Canvas, power_of_two
from .families import FAMILIES
from .plain import PLAIN, draw_plain
from .stream import Stream

FAMILY_NAMES = (*PLAIN, *FAMILIES, "classic", "every-code", "exhaustive")
NON_FINITE = ("nan", "inf")


class Source(Protocol):
    """Anything that yields an input: a seeded case, or a tensor in a file."""

    @property
    def id(self) -> str: ...

    def task(self, recipe: Recipe, device: str) -> Task: ...


@dataclass(frozen=True)
class Case:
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
        extras = {
            "tokens": self.tokens and "+".join(map(str, self.tokens)),
            "layout": self.layout,
            "align": self.alignment,
        }
        parts = (self.family, "x".join(map(str, self.shape)), self.dtype, self.seed)
        return "/".join((*map(str, parts), *(f"{key}={value}" for key, value in extras.items() if value)))

    @staticmethod
    def parse(text: str) -> "Case":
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
        if case.tokens and 128 * sum(case.tokens) != case.shape[0]:
            raise UsageError(f"case {text}: the tokens add up to {128 * sum(case.tokens)} rows, not {case.shape[0]}")
        if case.dtype == "e4m3" and len(case.shape) != 2:
            raise UsageError(f"case {text}: E4M3 input must be a matrix")
        return case

    def task(self, recipe: Recipe, device: str) -> Task:
        stream = Stream(f"{self.family}/{self.seed}")
        if self.dtype != "e4m3":
            x, input_scales = self._values(recipe, stream, torch.device(device)), None
        elif recipe.family == "fp8-experts":
            x, input_scales = self._fp8_input(stream, device)
        else:
            raise NotImplementedError("E4M3 input is for fp8-experts only")
        return Task(
            recipe, x, expert_tokens(recipe, self.shape, self.tokens), input_scales, self.layout, self.alignment
        )

    def _values(self, recipe: Recipe, stream: Stream, device: torch.device) -> torch.Tensor:
        dtype = INPUT_DTYPES[self.dtype]
        if self.family == "classic":  # The one family that depends on torch's generator, and so on the device.
            generator = torch.Generator(device).manual_seed(self.seed)
            return torch.randn(self.shape, dtype=dtype, device=device, generator=generator)
        if self.family == "exhaustive":
            return sweep.draw(recipe, self.shape, self.dtype, self.seed, device)
        if self.family not in FAMILIES or math.prod(self.shape) == 0:
            return draw_plain(self.family, torch.empty(self.shape, dtype=dtype, device=device), stream)
        grid = Grid.of(recipe, self.shape)
        canvas = Canvas(recipe, grid.count, dtype, self.seed, stream)
        return grid.join(canvas.finish(FAMILIES[self.family](canvas))).to(device)

    def _fp8_input(self, stream: Stream, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Any finite E4M3 codes, and 1x128 scales of either sign."""
        codes = torch.empty(self.shape, dtype=torch.uint8, device=device)
        stream.fill(codes, lambda words: (words >> 8) % 127 + (words & 128))
        grid = (self.shape[0], ceil_div(self.shape[1], 128))
        scales = stream.uniform(*grid, low=1, high=2) * power_of_two(stream.integers(*grid, low=-8, high=1))
        return codes.view(torch.float8_e4m3fn), (scales * stream.signs(*grid)).float().to(device)


def expert_tokens(
    recipe: Recipe, shape: tuple[int, ...], units: tuple[int, ...] | None = None
) -> tuple[int, ...] | None:
    """Rows per expert. Unless given, there are three experts and the middle one is empty."""
    if recipe.family != "fp8-experts" or len(shape) != 2 or shape[0] % 128:
        return None
    total = shape[0] // 128
    return tuple(128 * count for count in units or (total - total // 2, 0, total // 2))
