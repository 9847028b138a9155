"""Which GEMM cases a run gets. The ones that say most come first, since a slow kernel may not get them all."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import torch

from ...backends.errors import choose, comma_list
from ...backends.gemm.product import Product
from ..variations import VARIATIONS
from .case import GemmCase
from .dice import Dice
from .families import GEMM_FAMILIES

GEMM_SUITES = ("thorough", "quick")

Shape = tuple[int, int, int]

WHOLE_TILES = (256, 256, 512)
"""A shape that any kernel takes."""

# Either side of the sizes of tiles, and of the thresholds at which libraries choose another kernel.
_M = (
    1,
    16,
    17,
    129,
    4,
    65,
    33,
    2,
    3,
    5,
    7,
    8,
    9,
    15,
    24,
    31,
    32,
    48,
    63,
    64,
    96,
    127,
    128,
    192,
    255,
    257,
    384,
    511,
    512,
    513,
    1023,
    1024,
    1025,
    1537,
    2049,
    4100,
)
_N = (
    384,
    144,
    128,
    64,
    1,
    129,
    8,
    16,
    2,
    7,
    24,
    32,
    48,
    72,
    96,
    120,
    127,
    136,
    192,
    255,
    264,
    272,
    320,
    512,
    576,
    640,
    768,
    1024,
    1040,
    1152,
    2112,
    4224,
)
_K = (
    384,
    128,
    640,
    400,
    4224,
    16512,
    1040,
    16,
    32,
    48,
    64,
    96,
    127,
    129,
    136,
    144,
    160,
    192,
    256,
    272,
    320,
    768,
    896,
    1024,
    1152,
    1536,
    2048,
    2176,
    2880,
    4096,
    8192,
    8320,
)
_SQUARE = (
    (4, 512, 512),
    (128, 128, 128),
    (256, 256, 256),
    (384, 384, 384),
    (16, 1024, 1024),
    (2, 256, 256),
    (16, 16, 256),
)
_DECODE_AND_PREFILL = (1, 16, 64, 1025)
_MANY_EXPERTS = 130
_MIXED = 48
_MOST_MIXED_WORK = 2**29

_COMPARED = ((48, 512, 2048), (16, 4096, 4096), (2048, 4096, 4096))
_MODELS = ((1, 576, 7168), (48, 896, 4864), (1100, 1280, 256), (16, 2880, 2880), (1, 4096, 4096))
_MODELS_ON_A_GPU = (
    (512, 4096, 4096),
    (64, 14336, 4096),
    (8, 4096, 14336),
    (130, 2048, 18432),
    (4097, 7168, 2048),
    (2, 151936, 896),
    (16400, 1536, 1024),
    (16, 256, 66048),
)


def gemm_cases(product: Product, suite: str, seed: int, gpu: bool) -> list[tuple[GemmCase, str | None]]:
    """Each with the name of a call variation, or None for the plain call."""
    families = [name for name, family in GEMM_FAMILIES.items() if family.applies_to(product)]
    first = [GemmCase(name, _with_its_depth(name, WHOLE_TILES), seed, bias=name == "zeros") for name in families]
    first.append(GemmCase("sums", (128, 256, 256), seed, bias=True))
    by_rows = [
        GemmCase(name, _with_its_depth(name, (m, 256, 512)), seed, bias=name == "zeros")
        for m in _DECODE_AND_PREFILL
        for name in families[1:]
    ]
    sweeps = (
        [(m, 256, 512) for m in _M],
        [(_either_path(number), n, 512) for number, n in enumerate(_N)],
        [(_either_path(number), 256, k) for number, k in enumerate(_K)],
        list(_SQUARE),
    )
    shapes = list(filter(None, chain.from_iterable(zip_longest(*sweeps))))
    shapes += [(_either_path(number + 1), n, 512) for number, n in enumerate(_N)]
    shapes += [(_either_path(number + 1), 256, k) for number, k in enumerate(_K)]
    swept = [GemmCase("sums", shape, seed, bias=number % 5 == 2) for number, shape in enumerate(shapes)]
    varied = [(GemmCase("sums", (128, 256, 256), seed, bias=True), name) for name in VARIATIONS]
    early = [*first, *swept[:24], *by_rows[: len(families) - 1]]
    if suite == "quick":
        return [*((case, None) for case in early), *varied]

    models = [*_MODELS, *(_MODELS_ON_A_GPU if gpu else ())][: 3 if product.experts else None]
    late = [*by_rows[len(families) - 1 :], *swept[24:], *_mixed(families, seed)]
    late += [GemmCase("sums", shape, seed) for shape in models]
    late += [GemmCase("normal", shape, seed) for shape in _COMPARED[: 3 if gpu else 1]]
    if product.experts:
        tokens = tuple((3, 0, 1, 2, 0, 5, 1)[expert % 7] for expert in range(_MANY_EXPERTS))
        late.append(GemmCase("sums", (sum(tokens), 128, 256), seed, tokens=tokens, idle=3))
    late.sort(key=lambda case: math.prod(max(length, 64) for length in case.shape))
    varied_again = [(GemmCase("sums", (4, 256, 2048), seed), name) for name in VARIATIONS]
    return [*((case, None) for case in early), *varied, *((case, None) for case in late), *varied_again]


def _either_path(number: int) -> int:
    """An M for decoding and one for a prefill, by turns."""
    return (16, 128, 1, 128)[number % 4]


def _with_its_depth(family: str, shape: Shape) -> Shape:
    """Partial sums need many terms to grow, and large codes leave room for few."""
    m, n, k = shape
    return (
        m,
        n,
        {"cancelling": 4096 if m < 256 else 2048, "scaled-sums": 768, "large-sums": 256, "large-results": 256}.get(
            family, k
        ),
    )


def _mixed(families: Sequence[str], seed: int) -> Iterator[GemmCase]:
    """Shapes that are unusual along several axes at once. Half of them keep to whole tiles in N and K."""
    dice = Dice(f"gemm/shapes/{seed}", torch.device("cpu"))
    exact = [name for name in families if name in ("sums", "read-back", "cancelling", "read-back-a")]
    for number in range(_MIXED):
        step = 128 if number % 2 else 1
        axes = _M, [n for n in _N if n % step == 0], [k for k in _K if k % step == 0]
        m = n = k = _MOST_MIXED_WORK
        while max(m, 128) * n * k > _MOST_MIXED_WORK or m * k > 2**21:
            m, n, k = (axis[dice.number(len(axis))] for axis in axes)
        family = exact[number // 3 % len(exact)] if number % 3 == 0 else "sums"
        yield GemmCase(family, (m, n, k), seed, bias=family == "sums" and number % 4 == 1)


def select_gemm_cases(
    cases: Sequence[tuple[GemmCase, str | None]], typed: Sequence[str], seed: int
) -> list[tuple[GemmCase, str | None]]:
    """`typed` holds families, ids, which get every call variation, and bare shapes, which get every family."""
    chosen: list[tuple[GemmCase, str | None]] = []
    for word in comma_list(typed) or typed:
        if "/" in word:
            chosen += [(GemmCase.parse(word), name) for name in (None, *VARIATIONS)]
        elif word[:1].isdigit():
            families = dict.fromkeys(case.family for case, _ in cases)
            chosen += [(GemmCase.parse(f"{family}/{word}/codes/{seed}"), None) for family in families]
        else:
            family = choose(word, GEMM_FAMILIES, "GEMM case family")
            chosen += [(case, name) for case, name in cases if case.family == family]
    return chosen
