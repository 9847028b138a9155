"""What llama.cpp's converter does to a transformers model's tensors, besides renaming and stacking them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..files.architecture import Architecture
from ..files.names import is_embedding, last_word
from ..gguf.architectures import Conversion
from .rows import OriginalRows

_SPARE_TOKENS = 256
"""Gemma 3's embedding is padded beyond its tokenizer, and the converter cuts that off."""


class Converter:
    def __init__(self, conversion: Conversion, architecture: Architecture) -> None:
        """`architecture` is the original's."""
        self._conversion = conversion
        self._architecture = architecture

    def rows(self, name: str, source: OriginalRows) -> OriginalRows:
        """For a module's weight or bias."""
        word = last_word(name)
        rows, columns = source.shape
        if self._conversion.interleaves_heads and word in ("q_proj", "k_proj", "qkv_proj"):
            return replace(source, row_order=self._interleaved(rows, has_values=word == "qkv_proj"))
        if self._conversion.tiles_value_heads and ".linear_attn." in name:
            head = (
                1 if word.startswith(("in_proj_a", "in_proj_b")) else self._architecture.size("linear_value_head_dim")
            )
            if word == "out_proj":
                return replace(source, column_order=self._tiled(columns, head))
            return replace(source, row_order=self._tiled(rows, head, sets=len(source.bands)))
        return source

    def without_spare_tokens(self, name: str, source: OriginalRows, rows: int) -> OriginalRows:
        is_cut = is_embedding(name) and "gemma3" in self._conversion.model_types
        if is_cut and 0 < source.shape[0] - rows <= _SPARE_TOKENS:
            return replace(source, bands=((source.bands[0][0], range(rows)),))
        return source

    def vector(self, role: str, values: Tensor) -> Tensor:
        """For a tensor that is neither a matrix, a norm nor a matrix's bias."""
        if self._conversion.tiles_value_heads and role in ("A_log", "dt_bias"):
            order = self._tiled(len(values), 1)
            values = values if order is None else values[order]
            return -values.float().exp() if role == "A_log" else values
        return values

    def _interleaved(self, rows: int, has_values: bool) -> Tensor | None:
        head = self._architecture.head_dim
        values = self._architecture.size("num_key_value_heads") * head if has_values else 0
        if not head or head % 2 or rows % head or values > rows:
            return None
        order = torch.arange(rows)
        return torch.cat(
            (order[: rows - values].view(-1, 2, head // 2).transpose(1, 2).flatten(), order[rows - values :])
        )

    def _tiled(self, count: int, head: int, sets: int = 1) -> Tensor | None:
        """The value heads come last. Two matrices that were joined have two sets of them."""
        keys, values = (self._architecture.size(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        if not keys or values % keys or not 0 < sets * values * head <= count:
            return None
        others, own = torch.arange(count).split([count - sets * values * head, sets * values * head])
        return torch.cat((others, own.view(sets, keys, -1, head).transpose(1, 2).flatten()))


def rope_factors(settings: Mapping[str, Any], head_dim: int) -> dict[str, Tensor]:
    """By module: the tensors that stand for a config's scaling of RoPE. Each divides the frequencies."""
    if settings.get("rope_long_factor") and settings.get("rope_short_factor"):
        return {f"rope_factors_{kind}": torch.tensor(settings[f"rope_{kind}_factor"]) for kind in ("long", "short")}
    if settings.get("rope_type") != "llama3":
        return {}
    low, high = settings.get("rope_low_freq_factor", 1.0), settings.get("rope_high_freq_factor", 4.0)
    frequencies = settings.get("rope_theta", 10000.0) ** (-torch.arange(0, head_dim, 2).double() / head_dim)
    turns = settings.get("rope_original_max_position_embeddings", 8192) * frequencies / (2 * math.pi)
    unscaled = ((turns - low) / (high - low)).nan_to_num(1).clamp(0, 1)
    return {"rope_freqs": 1 / (unscaled + (1 - unscaled) / settings.get("rope_factor", 8.0))}
