"""The architectures whose conversion is known: what llama.cpp calls each of transformers' tensors and settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

_OUTSIDE = {"token_embd": "model.embed_tokens", "output": "lm_head"}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
}
_LIKE_LLAMA = {"output_norm": "model.norm"} | {f"blk.*.{ours}": theirs for ours, theirs in _IN_A_LAYER.items()}
_BESIDE_THE_DRAFTS = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_NUMBERED = re.compile(r"(blk|h|model\.layers)\.(\d+)(?![^.])\.?(.*)")

SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale",
    "full_attention_interval": "full_attention_interval",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "rope_factor",
}
"""From the keys that follow the architecture's name."""


@dataclass(frozen=True)
class Conversion:
    model_types: tuple[str, ...] = ()
    """Those of the models that are converted to it. None where the conversion is not known."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Of modules, or of whole tensors."""
    layers: str = "model.layers"
    interleaves_heads: bool = False
    """Whether the two halves of each head of q and k are interleaved."""
    tiles_value_heads: bool = False
    """Whether linear attention has the first value head of every key head first, and then the second ones."""
    has_a_window: bool = False
    """Whether llama.cpp reads its sliding window."""

    def with_names(self, **names: str) -> "Conversion":
        """Of a layer's modules."""
        return replace(self, names={**self.names, **{f"blk.*.{ours}": theirs for ours, theirs in names.items()}})

    def in_transformers(self, name: str) -> str:
        return _renamed(name, self.layers, self._forwards)

    def as_a_draft(self, name: str, first: int) -> str:
        """GGUF numbers draft layers on from `first`. Qwen keeps them apart."""
        numbered = _NUMBERED.fullmatch(name)
        if not self.tiles_value_heads or not numbered or int(numbered[2]) < first:
            return name
        module, _, role = numbered[3].rpartition(".")
        if module in _BESIDE_THE_DRAFTS:
            return f"mtp.{_BESIDE_THE_DRAFTS[module]}.{role}"
        return f"mtp.layers.{int(numbered[2]) - first}.{numbered[3]}"

    def in_gguf(self, name: str) -> str:
        return _renamed(name, "blk", self._backwards)

    @cached_property
    def _forwards(self) -> dict[str, str]:
        return {
            ours: f"{self.layers}.*.{theirs}" if ours.startswith("blk.") else theirs
            for ours, theirs in {**_OUTSIDE, **self.names}.items()
        }

    @cached_property
    def _backwards(self) -> dict[str, str]:
        return {theirs: ours for ours, theirs in self._forwards.items()}


def _renamed(name: str, layers: str, table: Mapping[str, str]) -> str:
    """A module or a tensor. What the table lacks keeps its name within its layer."""
    numbered = _NUMBERED.fullmatch(name)
    general = f"{numbered[1]}.*.{numbered[3]}" if numbered else name
    module, _, role = general.rpartition(".")
    found = table.get(general) or (f"{table[module]}.{role}" if module in table else None)
    if not numbered:
        return found or name
    return found.replace("*", numbered[2]) if found else f"{layers}.{numbered[2]}.{numbered[3]}".removesuffix(".")


def _like_llama(*model_types: str, **traits: bool) -> Conversion:
    return replace(Conversion(model_types, _LIKE_LLAMA), **traits)


def _shared(word: str) -> dict[str, str]:
    return {f"ffn_{part}_shexp": f"mlp.{word}.{part}_proj" for part in ("gate", "up", "down")}


_NORMS_AFTER = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_NORMS_OF_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", **_NORMS_AFTER}
_SHARED_OF_QWEN = {**_shared("shared_expert"), "ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
_LINEAR_ATTENTION = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OF_DEEPSEEK = {
    **_shared("shared_experts"),
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_OF_GPT_OSS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}

CONVERSIONS = {
    "llama": _like_llama("llama", "mistral", "mixtral", interleaves_heads=True),
    "smollm3": _like_llama("smollm3", interleaves_heads=True),
    "granite": _like_llama("granite", interleaves_heads=True),
    "granitemoe": _like_llama("granitemoe", interleaves_heads=True).with_names(ffn_gate_inp="mlp.router"),
    "qwen2": _like_llama("qwen2"),
    "qwen3": _like_llama("qwen3"),
    "qwen2moe": _like_llama("qwen2_moe").with_names(**_SHARED_OF_QWEN),
    "qwen3moe": _like_llama("qwen3_moe"),
    "qwen35": _like_llama("qwen3_5_text", "qwen3_5", tiles_value_heads=True).with_names(**_LINEAR_ATTENTION),
    "qwen35moe": _like_llama("qwen3_5_moe_text", "qwen3_5_moe", tiles_value_heads=True).with_names(
        **_LINEAR_ATTENTION, **_SHARED_OF_QWEN
    ),
    "gemma": _like_llama("gemma"),
    "gemma2": _like_llama("gemma2", has_a_window=True).with_names(**_NORMS_OF_GEMMA),
    "gemma3": _like_llama("gemma3_text", "gemma3", has_a_window=True).with_names(**_NORMS_OF_GEMMA),
    "phi3": _like_llama("phi3").with_names(ffn_up="mlp.gate_up_proj"),
    "olmo2": _like_llama("olmo2").with_names(**_NORMS_AFTER),
    "command-r": _like_llama("cohere"),
    "deepseek2": _like_llama("deepseek_v3", "deepseek_v2", "kimi_k2").with_names(**_OF_DEEPSEEK),
    "gpt-oss": _like_llama("gpt_oss", has_a_window=True).with_names(**_OF_GPT_OSS),
    "gpt2": Conversion(("gpt2",), {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}, "h").with_names(
        attn_norm="ln_1",
        attn_qkv="attn.c_attn",
        attn_output="attn.c_proj",
        ffn_norm="ln_2",
        ffn_up="mlp.c_fc",
        ffn_down="mlp.c_proj",
    ),
}
"""By `general.architecture`."""
