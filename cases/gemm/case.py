"""A GEMM case: a short id that, with a product, stands for the same bits everywhere."""

import math
import re
from dataclasses import dataclass, replace

import torch

from ...backends.errors import UsageError, choose
from ...backends.gemm.kernel import Needs
from ...backends.gemm.product import Product
from ...backends.gemm.task import GemmTask
from ...backends.spec.grid import round_up
from ..source import SMALL_INPUT, NoInput, Source
from .dice import LONGEST_AXIS, Dice
from .families import GEMM_FAMILIES, Draft
from .layers import anchored

_ID = re.compile(
    r"([\w-]+)/(\d{1,7})x(\d{1,7})x(\d{1,7})/(codes|x)/(\d{1,18})(/bias(?:=(fp16|fp32))?)?"
    r"(?:/tokens=(\d{1,6}(?:\+\d{1,6}){0,511})(?:x([1-9]\d{0,2}))?/idle=(\d{1,5}))?",
    re.ASCII,
)
_BIAS_STEPS = {"bf16": 2**6, "fp16": 2**10, "fp32": 2**11}
"""A bias is a number of such parts of 1, below 2. Float32 can add that to any sum without rounding."""
_MOST_ELEMENTS = 2**28
"""In an operand, or in the result."""


@dataclass(frozen=True)
class GemmCase(Source[Product, GemmTask]):
    """docs/gemm.md explains its id."""

    family: str
    shape: tuple[int, int, int]
    seed: int
    from_x: bool = False
    bias: str | None = None
    """The dtype whose bits it fills."""
    tokens: tuple[int, ...] = ()
    """Each expert's rows."""
    idle: int = 0

    @property
    def id(self) -> str:
        words = [self.family, "x".join(map(str, self.shape)), "x" if self.from_x else "codes", str(self.seed)]
        words += [f"bias={self.bias}".removesuffix("=bf16")] if self.bias else []
        words += [f"tokens={_in_brief(self.tokens)}", f"idle={self.idle}"] if self.tokens else []
        return "/".join(words)

    @property
    def reach(self) -> str:
        return GEMM_FAMILIES[self.family].reach

    @property
    def is_small(self) -> bool:
        return self._most_elements <= SMALL_INPUT

    @property
    def follows_from_id(self) -> bool:
        return True

    @property
    def _most_elements(self) -> int:
        m, n, k = self.shape
        return max((m + self.idle) * max(n, k), n * k) * max(len(self.tokens), 1)

    @staticmethod
    def parse(text: str) -> "GemmCase":
        found = _ID.fullmatch(text.strip().lower())
        if not found:
            raise UsageError(
                f"{text!r} is not a GEMM case: expected family/MxNxK/codes/seed, as in sums/16x256x384/codes/0"
            )
        family, m, n, k, kind, seed, has_a_bias, bias, tokens, repeats, idle = found.groups()
        case = GemmCase(
            choose(family, GEMM_FAMILIES, "GEMM case family"),
            (int(m), int(n), int(k)),
            int(seed),
            kind == "x",
            has_a_bias and (bias or "bf16"),
            tuple(map(int, tokens.split("+"))) * int(repeats or 1) if tokens else (),
            int(idle or 0),
        )
        if not 0 < min(case.shape) <= max(case.shape) <= LONGEST_AXIS or case._most_elements > _MOST_ELEMENTS:
            raise UsageError(
                f"case {text}: M, N and K go from 1 to {LONGEST_AXIS:,}, and a matrix has at most 2^28 elements"
            )
        if case.tokens and sum(case.tokens) != case.shape[0]:
            raise UsageError(f"case {text}: the tokens add up to {sum(case.tokens)} rows, not {case.shape[0]}")
        return case

    def fitted(self, product: Product, needs: Needs) -> "GemmCase":
        """The nearest case that the product has, and that a kernel with those needs takes."""
        of_m, of_n, of_k = needs.multiple
        m, n, k = self.shape
        tokens = (self.tokens or self._dealt_out()) if product.experts else ()
        idle = (self.idle if self.tokens else (0, 5, 16)[(m + n // 8 + k // 8) % 3]) if tokens else 0
        if product.experts == "masked":
            idle = round_up(max(tokens) + idle, of_m) - max(tokens)
        else:
            tokens = tuple(round_up(each, of_m) for each in tokens)
            idle = round_up(idle, of_m)
        k = round_up(k, math.lcm(of_k, product.a.depth_multiple, product.b.depth_multiple))
        shape = sum(tokens) or round_up(m, of_m), round_up(n, of_n), k
        from_x = product.a.is_quantized and (self.from_x or needs.takes_x)
        return replace(self, shape=shape, from_x=from_x, bias=self.bias and needs.bias, tokens=tokens, idle=idle)

    def _dealt_out(self) -> tuple[int, ...]:
        """Uneven shares of M, among which at least one is empty."""
        m, n, k = self.shape
        dice = Dice(f"tokens/{m}x{n}x{k}/{self.seed}", torch.device("cpu"))
        experts = (3, 4, 4, 5, 9)[dice.number(5)] if n * k <= SMALL_INPUT else 3
        cuts = sorted(dice.number(m + 1) for _ in range(experts - 2))
        tokens = [end - start for start, end in zip([0, *cuts], [*cuts, m], strict=True)]
        tokens.insert(dice.number(experts), 0)
        return tuple(tokens)

    def task(self, recipe: Product, device: str) -> GemmTask:
        if self != self.fitted(recipe, Needs(bias=self.bias)):
            raise NoInput(f"{recipe} has no such case; the nearest is {self.fitted(recipe, Needs(bias=self.bias)).id}")
        if not GEMM_FAMILIES[self.family].applies_to(recipe):
            raise NoInput(f"{recipe} has no cases of the family {self.family}")
        m, n, k = self.shape
        parts = []
        for expert, rows in enumerate(self.tokens or (m,)):
            dice = Dice(f"gemm/{self.family}/{m}x{n}x{k}/{self.seed}/{expert}", torch.device(device))
            part = GEMM_FAMILIES[self.family].make(Draft(recipe, max(rows, 1), n, k, dice))
            if self.from_x:
                part = anchored(part, dice)
            if self.bias:
                steps = _BIAS_STEPS[self.bias]
                part = replace(part, bias=dice.integers(1, n, 1 - 2 * steps, 2 * steps - 1)[0] / steps)
            parts.append(part if rows else replace(part, a=part.a.cropped(0, k)))
        return GemmTask(recipe, tuple(parts), self.idle, self.from_x)


def _in_brief(tokens: tuple[int, ...]) -> str:
    """A long list that repeats itself is written once, with the number of times."""
    periods = (length for length in range(2, len(tokens) // 8) if tokens == tokens[:length] * (len(tokens) // length))
    period = next(periods, len(tokens))
    return "+".join(map(str, tokens[:period])) + (f"x{len(tokens) // period}" if period < len(tokens) else "")
