"""What the tensors that are not quantized show without the original."""

import math
from collections.abc import Iterator

import torch

from ....backends.spec.formats import raw_bits
from ..checkpoint import ParsedModule
from ..files.architecture import Architecture
from ..files.folder import StoredModule
from ..files.names import is_embedding, is_head, is_norm, last_word
from ..files.tensors import FLOATS, Stored
from ..flaws import Flaw
from .holes import hole_in, in_words, may_have_a_hole, runs_of_zeros
from .static_scales import STATIC_SCALES

_LARGE_HOLE = 2**20
_NEVER_ZERO = ("q_proj", "k_proj", "v_proj", "qkv_proj", "input_layernorm", "post_attention_layernorm", "norm", "ln_f")


def flaws_in_plain(module: StoredModule, parsed: ParsedModule, architecture: Architecture) -> Iterator[Flaw]:
    format = parsed.format
    others = (format.codes.role, format.scales.role, format.second_level, "weight_scale_2") if format else ()
    for role, stored in module.tensors.items():
        is_no_weight = role in others or role in STATIC_SCALES or "mask" in role
        if is_no_weight or stored.dtype not in FLOATS or not stored.count:
            continue
        first_non_finite, has_zeros = _scan(stored)
        if first_non_finite is not None:
            place = [int(each) for each in torch.unravel_index(torch.tensor(first_non_finite), stored.shape or (1,))]
            yield Flaw("non-finite-weight", f"{role} holds NaN or Inf, first at {place}")
        if has_zeros and role == "weight":
            yield from _zeroed(module.name, stored, architecture)


def _zeroed(name: str, stored: Stored, architecture: Architecture) -> Iterator[Flaw]:
    """An embedding may end in rows of zeros, which pad it."""
    is_needed = is_embedding(name) or is_head(name) or last_word(name) in _NEVER_ZERO
    if is_norm(name) and architecture.norm_offset(name):
        return
    if not any(stored.read(piece).any() for piece in stored.pieces()):
        if is_needed:
            yield Flaw("zeroed-tensor", "its weight is zero throughout")
    elif hole := hole_in(stored):
        yield Flaw("zeroed-tensor", hole)
    elif is_needed:
        for run in runs_of_zeros(stored):
            if len(run) >= (stored.size // 4 if run.stop == stored.size else _LARGE_HOLE):
                yield Flaw("zeroed-tensor", in_words(stored, run))


def _scan(stored: Stored) -> tuple[int | None, bool]:
    """The first NaN or Inf, and whether there are long runs of zeros.

    As integers, NaN and Inf are the highest values of either sign.
    """
    infinity = int(raw_bits(torch.tensor([math.inf], dtype=stored.read_as)))
    width = stored.read_as.itemsize
    has_zeros = False
    for piece in stored.pieces():
        values = stored.read(piece)
        bits = raw_bits(values).numpy()
        if int(bits.max()) >= infinity or int(bits.view(f"u{width}").max()) >= infinity + 2 ** (8 * width - 1):
            return piece.start + int((~values.isfinite()).nonzero()[0]), False
        has_zeros = has_zeros or may_have_a_hole(bits)
    return None, has_zeros
