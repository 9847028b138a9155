"""Which GEMM cases a run gets. The ones that say most come first, since a slow kernel may not get them all."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, zip_longest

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
_M = (1, 16, 17, 129, 4, 65, 33, 2, 3, 5, 7, 8, 9, 15, 24, 31, 32, 48, 63, 64, 96, 127, 128, 192, 255, 257, 384, 511)
_M += (512, 513, 1023, 1024, 1025, 1537, 2049, 4100)
_N = (384, 144, 128, 64, 1, 129, 8, 16, 2, 7, 24, 32, 48, 72, 96, 120, 127, 136, 192, 255, 264, 272, 320, 512, 576)
_N += (640, 768, 1024, 1040, 1152, 2112, 4224)
_K = (384, 128, 640, 400, 4224, 16512, 1040, 16, 32, 48, 64, 96, 127, 129, 136, 144, 160, 192, 256, 272, 320, 768)
_K += (896, 1024, 1152, 1536, 2048, 2176, 2880, 4096, 8192, 8320)
_SQUARE = ((4, 512, 512), (128, 128, 128), (256, 256, 256), (384, 384, 384), (16, 1024, 1024), (2, 256, 256))

_BANDS = (1, 2, 4, 8, 16, 24, 48, 80, 128, 200, 512, 1025)
"""An M within each range that may have a kernel of its own."""
_RAGGED = 8208
"""Beyond the usual thresholds of N and K, and a multiple of 16 alone, which most kernels need."""
_ODD = 4099
_ROUND = ((256, 4096), (2048, 1024))
_ROUND_ON_A_GPU = (4096, 4096)
"""Weights that qualify for fast paths, which often insist on large powers of two."""
_ROUTINGS = (
    (3, 0, 1, 2, 0, 0) * 65,
    (*(2, 1, 0) * 14, 700, *(1, 0, 3) * 28),
    (4200, 16, 0, 1, 40, 0, 0, 7),
    (*(0,) * 15, 300),
    (128,) * 8,
    (127, 129, 64, 65, 63, 256, 16, 17, 15, 257, 32, 33),
)
"""Each expert's rows: a large model's, a busy one among many and among few, all to one, even shares, tiles' edges."""
_MIXED = 48
_MOST_MIXED_WORK = 2**29
_DEPTHS = {"cancelling": 4096, "scaled-sums": 768, "large-sums": 256, "large-results": 768}
"""Partial sums need many terms to grow, and large codes leave room for few."""

_COMPARED = ((48, 512, 2048), (16, 4096, 4096), (2048, 4096, 4096))
_MODELS = ((1, 576, 7168), (48, 896, 4864), (1100, 1280, 256), (16, 2880, 2880), (1, 4096, 4096))
_MODELS_ON_A_GPU = ((64, 14336, 4096), (8, 4096, 14336), (130, 2048, 18432), (4097, 7168, 2048), (2, 151936, 896))
_MODELS_ON_A_GPU += ((16400, 1536, 1024), (16, 256, 66048), (1, 50257, 768))


def gemm_cases(product: Product, suite: str, seed: int, gpu: bool) -> list[tuple[GemmCase, str | None]]:
    """Each with the name of a call variation, or None for the plain call."""
    families = [name for name, family in GEMM_FAMILIES.items() if family.applies_to(product)]

    def of_every_family(m: int, n: int = WHOLE_TILES[1], k: int | None = None) -> list[GemmCase]:
        shapes = ((m, n, k or _DEPTHS.get(name, WHOLE_TILES[2])) for name in families)
        return [
            GemmCase(name, shape, seed, bias=_bias_if(name == "zeros"))
            for name, shape in zip(families, shapes, strict=True)
        ]

    swept = [GemmCase("sums", shape, seed, bias=_bias_if(number % 3 == 2)) for number, shape in enumerate(_swept())]
    with_a_bias = GemmCase("sums", (128, 256, 256), seed, bias=_bias_if(True))
    early = [*of_every_family(WHOLE_TILES[0]), with_a_bias, *swept[:24], *of_every_family(1)]
    cases: list[tuple[GemmCase, str | None]] = [(case, None) for case in early]
    cases += [(with_a_bias, name) for name in VARIATIONS]
    if suite == "quick":
        return cases

    late = [case for m in _BANDS[1:] for case in of_every_family(m)]
    late += [case for m in (1, 16) for case in (*of_every_family(m, 4224, 256), *of_every_family(m, 128, 8320))]
    round_shapes = [(m, *weight) for m in (1, 4, 16, 128) for weight in _ROUND]
    round_shapes += [(m, *_ROUND_ON_A_GPU) for m in _BANDS if gpu and not product.experts]
    late += [case for shape in round_shapes for case in of_every_family(*shape) if case.family != "normal"]
    late += [*swept[24:], *_crossed(seed), *_mixed(families, seed)]
    models = [*_MODELS, *(_MODELS_ON_A_GPU if gpu else ())][: 3 if product.experts else None]
    late += [GemmCase("sums", shape, seed, bias=_bias_if(number % 2 == 1)) for number, shape in enumerate(models)]
    late += [GemmCase("normal", shape, seed) for shape in _COMPARED[: 3 if gpu and not product.experts else 1]]
    if product.experts:
        late += [GemmCase("sums", (sum(tokens), 128, 128), seed, tokens=tokens, idle=3) for tokens in _ROUTINGS]
    late = sorted(dict.fromkeys(late), key=lambda case: math.prod(max(length, 64) for length in case.shape))
    cases += [(case, None) for case in late]
    return [*cases, *((GemmCase("sums", (4, 256, 2048), seed), name) for name in VARIATIONS)]


def _bias_if(condition: bool) -> str | None:
    """Its dtype is fitted to the kernel's later."""
    return "bf16" if condition else None


def _swept() -> list[Shape]:
    """One axis at a time, by turns. Each N and each K comes with an M for decoding, and with one for a prefill."""

    def of_n_and_k(turn: int) -> tuple[list[Shape], list[Shape]]:
        rows = (16, 128, 1, 128)
        of_n = [(rows[(number + turn) % 4], n, 512) for number, n in enumerate(_N)]
        return of_n, [(rows[(number + turn) % 4], 256, k) for number, k in enumerate(_K)]

    sweeps = [(m, 256, 512) for m in _M], *of_n_and_k(0), _SQUARE
    return [*filter(None, chain.from_iterable(zip_longest(*sweeps))), *chain.from_iterable(of_n_and_k(1))]


def _crossed(seed: int) -> Iterator[GemmCase]:
    """Each band of M with wide, deep and small weights, whole and ragged, since dispatch looks at all three axes."""
    # Were the other side of a ragged weight always the same, a report might take that side for the trigger.
    for m, side in zip(_BANDS, cycle((384, 128))):
        yield GemmCase("sums", (m, 8320, 256), seed, bias=_bias_if(True))
        yield GemmCase("sums", (m, 256, 16512 if m <= 128 else 8320), seed, bias=_bias_if(True))
        yield from (GemmCase("sums", (m, *weight), seed) for weight in ((264, 400), (_RAGGED, side), (side, _RAGGED)))
    for m, side in ((1, 128), (16, 384), (128, 128)):
        weights = (_ODD, side), (side, _ODD), (4160, 144), (144, 4224)
        yield from (GemmCase("sums", (m, *weight), seed) for weight in weights)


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
        yield GemmCase(family, (m, n, k), seed, bias=_bias_if(family == "sums" and number % 4 == 1))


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
