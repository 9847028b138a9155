"""What a case or a call is like, for a reader who has not learnt their names."""

from collections.abc import Sequence

from ..findings import Finding
from ..model import Reach, Result, Verdict
from ..words import listed

CASE_FAMILIES = {
    "ties": "values that lie exactly between two codes",
    "boundaries": "values close to the boundary between two codes",
    "scale-ties": "blocks whose amax is close to where the scale changes",
    "powers": "blocks whose magnitudes range from tiny to huge",
    "spread": "tensors with both very small and very large values",
    "saturation": "values beyond the largest code",
    "outliers": "blocks with one large outlier",
    "constant": "blocks of one value or one sign",
    "tiny": "blocks that are zero or tiny",
    "signed-zeros": "blocks with zeros of either sign",
    "zeros": "a tensor of zeros",
    "near-ties": "blocks whose two four-over-six candidates are almost equally good",
    "ends": "rows whose largest value is near an end",
    "one-signed": "blocks whose values all have one sign",
    "gates": "very negative and very large gates",
    "near-eps": "rows whose mean square is close to eps",
    "cancelling": "Hadamard sums that cancel",
    "fractions": "values that lie between two codes",
    "halves": "values halfway between two codes",
    "levels": "values that the format holds exactly",
    "every-code": "some of the codes and scales that a decoder can get",
    "exhaustive": "some pairs of amax and element",
}
"""Those whose data is neither ordinary nor extreme."""

GEMM_CASES = {
    "sums": "sums of small whole numbers",
    "read-back": "single products with every code of b",
    "read-back-a": "single products with every code of a",
    "cancelling": "sums whose large terms cancel",
    "scaled-sums": "exact sums under scales that are no powers of two",
    "zeros": "blocks of zeros",
    "zero-input": "activations that are all zero",
    "large-sums": "sums of the largest codes or of outliers",
    "large-results": "results beyond fp16's range",
    "tiny": "values as small as gradients",
    "scale-range": "scales near the ends of E8M0's range",
    "normal": "normal data",
}

_SPECIAL_ORDINARY_DATA = {
    "gradients": "gradients",
    "small-gradients": "very small gradients",
    "activations": "activations with outliers",
    "heavy-tails": "heavy-tailed values",
    "rows": "rows of very different sizes",
}
"""The ordinary families that are not plain normal or uniform values."""

CALL_VARIATIONS = {
    "transposed": "a transposed view",
    "every-other-row": "a view of every other row",
    "leading-columns": "a view of a wider tensor's first columns",
    "offset": "a view that starts inside its storage",
    "misaligned": "a view that does not start on a 16-byte boundary",
    "dirty": "memory that was used before",
    "repeated": "repeated calls",
    "interleaved": "calls with other calls between them",
    "side-stream": "a CUDA stream other than the default one",
    "graph": "the replay of a CUDA graph",
}

_OF_THE_SHAPE = ("tail", "leading-axes", "shape", "index-overflow", "stale-padding")


def where_alone(finding: Finding) -> str | None:
    """What sets the ordinary cases that show a finding apart from those that do not, if anything does."""
    shown = [result for result in finding.shown_on(Reach.ORDINARY) if result.family and not result.variation]
    cases = {result.case for result in shown}
    others = [result for result in finding.comparable if result.family and result.case not in cases]
    if not shown or not others or any(result.verdict is Verdict.WRONG for result in others):
        return None
    families, shapes, dtypes = (_parts(shown, index) for index in range(3))
    if finding.cause.id in _OF_THE_SHAPE:
        return f"It was seen at shapes such as {listed(shapes[:2])}."
    if all(family in _SPECIAL_ORDINARY_DATA for family in families):
        return f"It was seen only in {listed([_SPECIAL_ORDINARY_DATA[family] for family in families])}."
    # A rare effect may miss a dtype or a shape by chance.
    if any(
        finding.sightings[place].blocks < result.blocks / 10
        for place, result in finding.results.items()
        if result.case in cases
    ):
        return None
    if not set(dtypes) & set(_parts(others, 2)):
        return f"It was seen only with {listed(dtypes)} input."
    if not set(shapes) & set(_parts(others, 1)):
        return f"It was seen only at some shapes, such as {listed(shapes[:2])}, and not at {_parts(others, 1)[0]}."
    return None


def _parts(results: Sequence[Result], index: int) -> list[str]:
    return list(dict.fromkeys(result.case.split("/")[index] for result in results))


def input_in_words(result: Result, reach: Reach | None, cause: str) -> str:
    """It follows the word "on"."""
    if result.variation:
        return CALL_VARIATIONS.get(result.variation, result.variation)
    if result.family is None:
        return "the saved operands" if result.is_of_a_gemm else "your tensors"
    if result.is_of_a_gemm:
        return GEMM_CASES.get(result.family, f"the case {result.case}")
    shape = result.case.split("/")[1]
    if "0" in shape.split("x"):
        return "an empty tensor"
    if reach is Reach.ORDINARY:
        return "ordinary data"
    if cause in _OF_THE_SHAPE or (result.family == "outliers" and not shape.startswith("128x")):
        return f"tensors of a shape such as {shape}" if "x" in shape else "tensors with one axis"
    if result.family in ("nan", "inf"):
        return "input that holds NaN or Inf"
    if reach is Reach.EXTREME:
        return "values near the ends of the dtype's range"
    return CASE_FAMILIES.get(result.family, f"the case {result.case}")
