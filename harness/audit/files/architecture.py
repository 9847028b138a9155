"""What a model's config says of its build, whichever words it uses."""

import re
from dataclasses import replace
from typing import Any

from ....reports.model import Verdict
from ..flaws import Flaw
from .config import Config
from .names import is_of_the_language_model, last_word, layer_and_kind, parent_of

LANGUAGE_SECTIONS = ("text_config", "llm_config", "language_config")
OTHER_WORDS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("hidden_activation", "activation_function"),
}

# Their norms multiply by 1 + w. Of Qwen's, those in linear attention do not.
_OFFSET_NORMS = re.compile(
    r"gemma[23]?(_text)?|(pali|recurrent_|vault|t5|shield)gemma.*|nemotron|minimax_m3.*|muse_.*|step3p[57].*|videoprism"
)
_OFFSET_NORMS_OF_QWEN = re.compile(r"qwen(3_next|3_5|4).*")
# Each layer of these has Llama's two norms, attention and a gated MLP, and their heads are untied by default.
_LIKE_LLAMA = re.compile(
    r"llama|mi(ni)?stral3?|mixtral|phi3|qwen[23](_vl|_5_vl)?(_moe)?(_text)?|deepseek_v(2|3|32)|kimi_k2|glm4(_moe)?"
    r"|gpt_oss|granite(moe)?|minimax_m2|seed_oss"
)
# These are known to use their modules' names and their settings as most models do.
_FAMILIAR = re.compile(
    rf"{_LIKE_LLAMA.pattern}|gemma.*|qwen3_(next|5.*)|llama4.*|smollm3|olmo[23e]?|cohere2?|phi(moe)?|starcoder2|gpt2"
    r"|gpt_neox|gptj|falcon|bloom|exaone4|nemotron|stablelm"
)
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")


class Architecture:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._values = dict(config.values)
        for section in LANGUAGE_SECTIONS:
            self._values |= config.section(section).values
        self.model_type = str(self.setting("model_type") or "")

    def going_by_names(self, flaw: Flaw) -> Flaw:
        """For a flaw that rests on what modules' names mean, which is only a guess in a model of another type."""
        if _FAMILIAR.fullmatch(self.model_type):
            return flaw
        return replace(flaw, text=f"{flaw.text}, if its names mean what they do in Llama", verdict=Verdict.WARNING)

    def setting(self, key: str) -> Any:
        """Of the language model, which may be one part of the whole."""
        stated = (self._values.get(word) for word in (key, *OTHER_WORDS.get(key, ())))
        return next((value for value in stated if value is not None), None)

    def size(self, key: str) -> int:
        """0 where the config gives no one number."""
        value = self.setting(key)
        return value if type(value) is int and value > 0 else 0

    def sizes_named(self, pattern: str) -> dict[str, int]:
        return {key: self.size(key) for key in self._values if re.search(pattern, key) and self.size(key)}

    @property
    def head_dim(self) -> int:
        heads = self.size("num_attention_heads")
        return self.size("head_dim") or (self.size("hidden_size") // heads if heads else 0)

    @property
    def ties_embeddings(self) -> bool | None:
        """None where the config leaves it to an unknown class. The outer section has the last word."""
        if self.setting("scale_decoder_outputs") is False:  # transformers 5 says so of a T5 with a head of its own.
            return False
        stated = self.config.values.get("tie_word_embeddings")
        stated = self.setting("tie_word_embeddings") if stated is None else stated
        if stated is None:
            return False if self.is_like_llama and not self.config.section("text_config") else None
        return bool(stated)

    @property
    def generates_text(self) -> bool:
        classes = str(self.config.values.get("architectures"))
        has_language_model = any(self.config.section(section) for section in LANGUAGE_SECTIONS)
        is_causal = "ForCausalLM" in classes or "LMHeadModel" in classes
        return is_causal or (has_language_model and "ForConditionalGeneration" in classes)

    @property
    def has_parts(self) -> bool:
        """Whether its language model has a tower beside it."""
        return any(map(self.config.values.get, (*LANGUAGE_SECTIONS, "vision_config")))

    @property
    def is_like_llama(self) -> bool:
        return bool(_LIKE_LLAMA.fullmatch(self.model_type))

    @property
    def describes_a_vision_tower(self) -> bool:
        """A class for text alone does not build one."""
        classes = str(self.config.values.get("architectures"))
        return bool(self.config.values.get("vision_config")) and "ForCausalLM" not in classes

    @property
    def is_of_mlx(self) -> bool:
        return bool(self.config.section("quantization").get("bits", int))

    def stores_transposed(self, module: str) -> bool:
        """Whether a plain weight is `[in, out]`, as GPT-2's projections are."""
        is_gpt2 = self.model_type in ("gpt2", "openai-gpt", "imagegpt")
        return is_gpt2 and last_word(module) in _CONV1D and not self.is_of_mlx

    def norm_offset(self, norm: str) -> int:
        """What the model adds to a norm's stored weight. mlx-lm stores Qwen's with the 1 added."""
        if not is_of_the_language_model(norm) and not norm.endswith("mm_soft_emb_norm"):
            return 0
        if _OFFSET_NORMS_OF_QWEN.fullmatch(self.model_type):
            return int(not self.is_of_mlx and not norm.endswith("linear_attn.norm"))
        return int(bool(_OFFSET_NORMS.fullmatch(self.model_type)))

    def is_draft(self, module: str) -> bool:
        """Whether it belongs to the layers that predict further tokens, which only speculative decoding loads."""
        if re.search(r"(^|[._])mtp([._]|$)", module):
            return True
        layer = layer_and_kind(module)[0]
        if last_word(parent_of(layer)) != "layers" or not is_of_the_language_model(module):
            return False
        first = self.size("num_hidden_layers")
        return first <= int(last_word(layer)) < first + self.draft_layers

    @property
    def draft_layers(self) -> int:
        return max(self.sizes_named("nextn|mtp.*(layers|modules)").values(), default=0)
