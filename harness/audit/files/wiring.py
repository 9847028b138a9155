"""Which module feeds which, as far as names and the config say.

A factor may move between two modules only along one of these links. A model whose names are not known has none, so a
smoothing in it is not explained.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .folder import Folder
from .names import is_embedding, is_head, is_norm, is_of_the_language_model, last_word, parent_of, sibling

MIXERS = re.compile(r"(self_?|linear_)?att(n|ention)|mixer|mamba|conv", re.IGNORECASE)
FEED_FORWARDS = re.compile(r"(shared_)?mlp|ffn?|feed_forward|(block_sparse_)?moe|fc1|DenseReluDense")

# The modules that write a block's result. Every other matrix of the right width reads the block's input.
WRITERS = re.compile(
    r"(o|out|down|c|output)_proj|o|wo(_[ab])?|w2|fc(2|_out)|linear_fc2|dense(_4h_to_h)?|proj|output_linear|to_out"
    r"|Wo|projection_layer"
)

# Of these norms, the first that a layer has stands before the block.
_BEFORE_A_MIXER = (
    *("input_layernorm", "ln_attn", "ln_1", "attention_norm", "attn_norm", "self_attn_layer_norm", "operator_norm"),
    *("layer_norm1", "norm1", "norm_1", "layernorm_before", "layer_norm", "norm", "ln"),
)
_BEFORE_A_FEED_FORWARD = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm", "ln_mlp", "ln_2", "ffn_norm"),
    *("final_layer_norm", "layer_norm2", "norm2", "norm_2", "layernorm_after", "post_attention_layernorm"),
    *_BEFORE_A_MIXER,  # The two blocks run side by side.
)
_INNER_NORMS = {
    "q_b_proj": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
    "wq_b": ("q_norm",),
    "o_proj": ("attn_sub_norm",),
    "down_proj": ("ffn_sub_norm",),
}
_NORMS_AFTER_THEIR_BLOCKS = ("bart", "marian", "openai-gpt", "wav2vec2", "hubert", "detr", "trocr", "xlm")

# By the module that reads, those whose rows it may share factors with.
_VALUES = ("v_proj", "wv", "v", "qkv_proj", "qkv", "c_attn")
_UPS = ("up_proj", "w3", "wi_1", "gate_up_proj", "input_linear", "fc1", "wi")
_GATES = {"up_proj": "gate_proj", "w3": "w1", "wi_1": "wi_0"}


@dataclass(frozen=True)
class Link:
    """Two weights between which each channel passes on its own, and in proportion."""

    writer: str
    reader: str


class Wiring:
    def __init__(self, folder: Folder) -> None:
        self._modules = folder.modules
        self._children = folder.children
        self._architecture = folder.architecture

    def norm_before(self, name: str) -> str | None:
        """The norm whose output a weight reads, if it has the width for that."""
        word = last_word(name)
        if is_head(name):
            return None if self._architecture.ties_embeddings else self.final_norm
        if word in _INNER_NORMS:
            return self._first_norm(name, _INNER_NORMS[word])
        if WRITERS.fullmatch(word) or is_norm(name) or self._has_its_norms_last:
            return None
        if name.endswith(("encoder_attn.q_proj", "EncDecAttention.q")):
            return self._first_norm(parent_of(name), ("encoder_attn_layer_norm", "layer_norm"))
        found = None
        while name:
            if FEED_FORWARDS.fullmatch(last_word(name)):
                found = self._norm_before_feed_forward(name)
            elif MIXERS.fullmatch(last_word(name)):
                found = self._first_norm(name, _BEFORE_A_MIXER)
            elif last_word(name) == "experts":
                found = self._first_norm(name, ("pre_feedforward_layernorm_2",))
            if found:
                return found
            name = parent_of(name)
        return None

    def readers_of(self, norm: str) -> list[str]:
        return self._readers.get(norm, [])

    def link_of(self, name: str) -> Link | None:
        """The link at either end of which a weight stands."""
        word = last_word(name)
        if WRITERS.fullmatch(word) and not self.norm_before(name):
            writer = next(filter(self._is_proportional, (sibling(name, each) for each in (*_VALUES, *_UPS))), None)
            return Link(writer, name) if writer else None
        if word not in (*_VALUES, *_UPS):
            return None
        readers = (each for each in self._children[parent_of(name)] if WRITERS.fullmatch(last_word(each)))
        return next((link for link in map(self.link_of, readers) if link and link.writer == name), None)

    def channels(self, link: Link, rows: int, columns: int) -> Tensor | None:
        """For each of the reader's columns, the writer's row that feeds it. None where the shapes do not fit."""
        word = last_word(link.writer)
        values = (rows - columns) // 2 if word in ("qkv_proj", "qkv", "c_attn") else rows
        if word in ("gate_up_proj", "input_linear"):
            values = rows // 2
        channels = torch.arange(columns)
        if values != columns:  # Several heads share each head of values.
            head = columns // (self._architecture.size("num_attention_heads") or 1)
            if word not in _VALUES or min(values, head) < 1 or columns % values or values % head:
                return None
            channels = channels // (head * (columns // values)) * head + channels % head
        return channels + rows - values

    @cached_property
    def final_norm(self) -> str | None:
        """It stands beside the embedding, as the list of layers does."""
        embeddings = [name for name in self._modules if is_embedding(name)]
        words = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f", "final_norm")
        return next(filter(None, (self._first_norm(embedding, words) for embedding in embeddings)), None)

    def writes_the_stream(self, name: str) -> bool:
        """Whether its output is added to the language model's residual stream."""
        is_writer = WRITERS.fullmatch(last_word(name)) or is_embedding(name)
        return bool(is_writer) and is_of_the_language_model(name) and not self._architecture.is_draft(name)

    @cached_property
    def _readers(self) -> dict[str, list[str]]:
        readers = defaultdict(list)
        for name in self._modules:
            if norm := self.norm_before(name):
                readers[norm].append(name)
        return readers

    @cached_property
    def _has_its_norms_last(self) -> bool:
        """Then a norm's output is the residual stream too, which can take no factors."""
        setting = self._architecture.setting
        return (
            self._architecture.model_type in _NORMS_AFTER_THEIR_BLOCKS
            or setting("do_layer_norm_before") is False
            or bool(setting("apply_residual_connection_post_layernorm"))
        )

    def _norm_before_feed_forward(self, block: str) -> str | None:
        found = self._first_norm(block, _BEFORE_A_FEED_FORWARD)
        is_after_attention = found == sibling(block, "post_attention_layernorm")
        if is_after_attention and sibling(block, "post_feedforward_layernorm") in self._modules:
            return None  # OLMo 2 has its norms on the blocks' results.
        return found

    def _first_norm(self, beside: str, words: tuple[str, ...]) -> str | None:
        return next((name for word in words if (name := sibling(beside, word)) in self._modules), None)

    def _is_proportional(self, writer: str) -> bool:
        """Whether doubling one of its rows doubles one of the reader's inputs. gpt-oss clamps them, and adds 1."""
        word = last_word(writer)
        if writer not in self._modules or word in _VALUES:
            return writer in self._modules
        if self._architecture.setting("swiglu_limit") or self._architecture.model_type == "gpt_oss":
            return False
        is_gated = word in ("gate_up_proj", "input_linear") or sibling(writer, _GATES.get(word, "?")) in self._modules
        return is_gated or "relu" in map(self._architecture.setting, ("hidden_act", "dense_act_fn"))
