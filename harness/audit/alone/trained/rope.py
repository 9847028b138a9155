"""Whether the rows of q and k are paired as RoPE turns them.

Each pair of rows spans a plane. Training gives the pairs of a head planes that overlap and that turn the same way.
"""

import re

from torch import Tensor

from ...files.folder import Folder
from ...files.names import is_of_the_language_model, last_word
from ...flaws import Flaw
from ...gguf.model import GgufModel
from .sample import RowSample
from .statistics import BEYOND_CHANCE

_PAIRS_HALVES = re.compile(
    r"llama|mi(ni)?stral|mixtral|qwen[23](_moe)?|gemma[23]?(_text)?|granite(moe)?|olmo2?|smollm3"
)
_CLEARLY = 4


def mispaired_rows(sample: RowSample, folder: Folder) -> Flaw | None:
    """In these models a pair lies half a head apart. For some of them llama.cpp has it side by side."""
    weight, architecture = sample.weight, folder.architecture
    head = architecture.head_dim
    is_turned = last_word(weight.module) in ("q_proj", "k_proj") and is_of_the_language_model(weight.module)
    if not is_turned or not _PAIRS_HALVES.fullmatch(architecture.model_type) or not head or head % 2:
        return None
    if weight.shape[0] % head or architecture.setting("rope_traditional") or architecture.setting("rope_interleaved"):
        return None
    declared, other = turnings(sample if len(sample.rows) >= head else RowSample.of(weight, count=head), head)
    text = "rows are in llama.cpp's order, with the halves of each head interleaved"
    if isinstance(folder, GgufModel) and folder.conversion.interleaves_heads:
        declared, other = other, declared
        text = "rows are in transformers' order, and llama.cpp needs the halves of each head interleaved"
    if other < max(BEYOND_CHANCE, _CLEARLY * abs(declared)):
        return None
    proof = f"RoPE's pairs of rows turn alike by {abs(declared):.1f} standard deviations, and by {other:.1f}"
    return Flaw("permuted-rows", f"{weight.subject} {text}: {proof} once that is undone")


def turnings(sample: RowSample, head: int) -> tuple[float, float]:
    """For pairs that lie half a head apart, and for those that lie side by side."""
    heads = sample.values[: len(sample.rows) // head * head].sign().view(-1, head, sample.weight.shape[1])
    products = heads @ heads.transpose(1, 2)
    halves = slice(head // 2), slice(head // 2, None)
    return _turning(products, *halves), _turning(products, slice(0, None, 2), slice(1, None, 2))


def _turning(products: Tensor, first: slice, second: slice) -> float:
    """In standard deviations. The determinant of two pairs' products is positive if their planes turn the same way."""
    along = products[:, first, first] * products[:, second, second]
    across = products[:, first, second] * products[:, second, first]
    determinants = (along - across).triu(1)
    return float(determinants.sum() / determinants.norm().clamp(min=1))
