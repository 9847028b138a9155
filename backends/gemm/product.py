"""What a GEMM computes: a recipe for each operand, written `A @ B`."""

import re
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from ..errors import UsageError, choose, fold, parse_options
from ..spec import Recipe
from ..spec.formats import DTYPE_NAMES, Format, Integers
from ..spec.grid import ceil_div
from ..spec.recipes import matches

_PLAIN = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}


@dataclass(frozen=True)
class Factor:
    """How one operand is held: by a quantizer's recipe, or as plain 16-bit values."""

    held_as: Recipe | torch.dtype
    experts: str | None = None
    """How its rows belong to experts: `masked` or `offsets`."""

    @staticmethod
    def parse(text: str) -> "Factor":
        name, _, options = text.partition(":")
        if fold(name) in _PLAIN:
            experts = parse_options(options, ("experts",), name.strip()).get("experts")
            return Factor(_PLAIN[fold(name)], experts and choose(experts, ("masked", "offsets"), "experts"))
        recipe = Recipe.parse(text.strip())
        if reason := _why_no_gemm_reads(recipe):
            raise UsageError(f"{text.strip()}: {reason}")
        return Factor(recipe, recipe.experts)

    def __str__(self) -> str:
        """Only the options that say something of how it is read."""
        if isinstance(self.held_as, torch.dtype):
            return DTYPE_NAMES[self.held_as] + (f":experts={self.experts}" if self.experts else "")
        recipe = self.held_as
        always = ("map",) if recipe.blocking.flat else ("block",) if recipe.scheme == "fp8" else ()
        options = ",".join(
            f"{key}={value}" for key, value in recipe.options if key in always or not recipe.is_default(key)
        )
        return f"{recipe.family}:{options}" if options else recipe.family

    @property
    def dtype(self) -> torch.dtype | None:
        """That of plain values."""
        return self.held_as if isinstance(self.held_as, torch.dtype) else None

    @property
    def recipe(self) -> Recipe:
        """For code that plain values do not reach."""
        assert isinstance(self.held_as, Recipe)
        return self.held_as

    @property
    def is_quantized(self) -> bool:
        return self.dtype is None

    @property
    def element(self) -> Format:
        return self.recipe.element

    @property
    def is_integer(self) -> bool:
        return self.is_quantized and isinstance(self.element, Integers)

    @property
    def has_zero_points(self) -> bool:
        return self.is_quantized and self.recipe.has_zero_points

    @property
    def has_tensor_scale(self) -> bool:
        return self.is_quantized and self.recipe.two_level and self.recipe["scale"] != "none"

    @property
    def scale_format(self) -> Format | None:
        return self.recipe.scale_format if self.is_quantized else None

    @cached_property
    def block(self) -> tuple[int, int]:
        """Rows, and columns of K. 0 stands for the whole axis."""
        return (0, 0) if self.dtype or self.recipe.per_tensor else self.recipe.block

    def scale_shape(self, rows: int, depth: int) -> tuple[int, int]:
        block_rows, block_columns = self.block
        return ceil_div(rows, block_rows) if block_rows else 1, ceil_div(depth, block_columns) if block_columns else 1

    @property
    def depth_multiple(self) -> int:
        """That of K. Only blocks with a float scale of their own may be short, and 4-bit codes come in pairs."""
        if self.dtype:
            return 1
        if self.scale_format or self.recipe.blocking.flat:
            return self.block[1]
        return 8 if self.element.bits < 8 else 1

    @property
    def stored(self) -> tuple[object, ...]:
        """All that a reader of its bytes must know. How a quantizer chose them is no part of that."""
        if self.dtype:
            return self.dtype, self.experts
        second_level = self.has_tensor_scale, self.recipe.get("scale") == "row"
        return self.recipe.scheme, self.element.name, self.block, self.has_zero_points, second_level, self.experts


def _why_no_gemm_reads(recipe: Recipe) -> str | None:
    if recipe.transform or recipe.stochastic:
        return "before= and rounding= say how codes are made, and a GEMM only reads them; leave them out"
    if recipe.blocking.columns == 1:
        return "a GEMM's blocks run along K, which is the last axis of both a and b"
    if recipe.nested:
        return "nested scales are not taken; decode them in the function, and name nested=false"
    if recipe.experts and recipe.blocking.rows > 1:
        return "with experts, the blocks of a are one row high"
    return None


@dataclass(frozen=True)
class Product:
    """`a @ b.T`, where `a` is M by K and `b` is N by K. `str` gives a text that parses back to it."""

    a: Factor
    b: Factor

    @staticmethod
    def parse(text: str) -> "Product":
        return _parsed(text)

    @staticmethod
    def of(a: str, b: str) -> "Product":
        product = Product(Factor.parse(a), Factor.parse(b))
        if product.b.experts:
            raise UsageError("experts= belongs in the recipe of a, whose rows are dealt out to them")
        return product

    def __str__(self) -> str:
        return f"{self.a} @ {self.b}"

    @property
    def family(self) -> str:
        return " @ ".join(str(factor).partition(":")[0] for factor in (self.a, self.b))

    @property
    def slug(self) -> str:
        """In characters that suit a file name and `pytest -k`."""
        return "gemm-" + re.sub(r"[:,]\w+=| @ ", "-", str(self).replace("pow2=true", "scale=pow2"))

    @property
    def experts(self) -> str | None:
        return self.a.experts

    @property
    def activation_dtype(self) -> torch.dtype | None:
        """Where one operand is plain, as in a weight-only product."""
        return self.a.dtype or self.b.dtype

    @property
    def exact_total(self) -> int:
        """Below this many times their common power of two, terms add up exactly in any valid accumulator.

        Tensor cores keep 14 bits of a sum of FP8 products. Integers are summed in 32 bits, or in float32 with room for
        the terms of their zero points.
        """
        return 2**22 if self.a.is_integer and self.b.is_integer else 2**14

    def is_stored_as(self, other: "Product") -> bool:
        return (self.a.stored, self.b.stored) == (other.a.stored, other.b.stored)

    def matches(self, pattern: str) -> bool:
        """Whether each operand has the family, and every option, that its side of the pattern names."""
        sides = pattern.split("@")
        return len(sides) == 2 and all(map(_matches, sides, (self.a, self.b)))


AnyRecipe = Recipe | Product


def parse_any(text: str) -> AnyRecipe:
    """Files and results hold a product where they hold a quantizer's recipe."""
    return Product.parse(text) if "@" in text else Recipe.parse(text)


def fits_pattern(pattern: str, recipe: AnyRecipe) -> bool:
    if isinstance(recipe, Product):
        return recipe.matches(pattern)
    return "@" not in pattern and matches(pattern, recipe)


@cache
def _parsed(text: str) -> Product:
    a, _, b = text.partition("@")
    return Product.of(a, b)


def _matches(pattern: str, factor: Factor) -> bool:
    if fold(pattern.partition(":")[0]) in _PLAIN:
        named = Factor.parse(pattern)
        return named.dtype == factor.dtype and named.experts in (None, factor.experts)
    return factor.is_quantized and matches(pattern.strip(), factor.recipe)
