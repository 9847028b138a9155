"""A GGUF model under the names and the config that transformers would give it. Reports use its own names again."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ....backends.errors import UsageError
from ....reports.model import METADATA, SETTINGS
from ..files.architecture import Architecture
from ..files.config import Config
from ..files.folder import Folder
from ..files.names import module_and_role
from ..files.tensors import Stored
from ..flaws import Flaw
from . import architectures
from .architectures import CONVERSIONS, Conversion
from .header import Skipped, header_of, items_of

UNCONVERTED = "unconverted:"
_INTEGERS = ("I8", "I16", "I32", "I64")
_NAME = re.compile(r"\b(?:model\.|h\.\d|lm_head\b)(?:[\w.]*\w)?")
_KEYS = {word: key for key, word in architectures.SETTINGS.items()}
_SETTING = re.compile(rf"the config's ({'|'.join(_KEYS)}|vocab_size)\b")


class GgufArchitecture(Architecture):
    """The converter adds 1 to the norms that need it, and turns every matrix upright."""

    def norm_offset(self, norm: str) -> int:
        return 0

    def stores_transposed(self, module: str) -> bool:
        return False


def _once(value: Any, layers: Any) -> Any:
    """A size may be given for each layer."""
    return value[0] if isinstance(value, list) and len(value) == layers and len(set(value)) == 1 else value


class GgufModel(Folder):
    def __init__(self, path: Path) -> None:
        header = header_of(path)
        self.path = path
        self.files = header.files
        self.metadata = header.metadata
        self.types = header.types
        name = self.metadata.get("general.architecture")
        if not isinstance(name, str):
            raise UsageError(f"{path}: its metadata has no general.architecture")
        self.architecture_name = name
        self.conversion = CONVERSIONS.get(name, Conversion())
        own = {key.removeprefix(f"{name}."): value for key, value in self.metadata.items() if key.startswith(name)}
        self.settings = {key: _once(value, own.get("block_count")) for key, value in own.items()}
        self.hold(header.tensors)
        self.config = Config(path, self._config())
        self.architecture = GgufArchitecture(self.config)

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """Its producers hold every weight in float32."""
        return None

    def module_and_role(self, stored: Stored) -> tuple[str, str]:
        name = self.conversion.in_transformers(stored.name)
        if name == stored.name and self.conversion.in_gguf(name) != name:  # The converter has failed to rename it.
            name = f"{UNCONVERTED}{name}"
        layers, drafts = self.settings.get("block_count"), self.settings.get("nextn_predict_layers")
        if type(layers) is int and type(drafts) is int:
            name = self.conversion.as_a_draft(name, layers - drafts)
        module, role = module_and_role(name)
        return module, "ids" if stored.dtype in _INTEGERS else role

    def whole_value(self, key: str) -> Any:
        """A long list is read only now."""
        value = self.metadata.get(key)
        return items_of(self.files[0], value) if isinstance(value, Skipped) else value

    def index_flaws(self) -> Iterator[tuple[str, Flaw]]:
        return iter(())

    def name_of(self, module: str) -> str:
        if module.startswith(SETTINGS):
            return METADATA + self._key_of(module.removeprefix(SETTINGS))
        stored = next(iter(self.modules[module].tensors.values()), None) if module in self.modules else None
        if stored is None:
            return self.conversion.in_gguf(module)
        return re.sub(r"\.(weight|bias|scale|input_scale)$", "", stored.name)

    def in_its_own_words(self, text: str) -> str:
        text = _SETTING.sub(lambda found: f"the metadata's {self._key_of(found[1])}", text)
        return _NAME.sub(lambda found: self.conversion.in_gguf(found[0]), text).replace("the config", "the metadata")

    def _key_of(self, setting: str) -> str:
        if setting == "vocab_size":
            return "tokenizer.ggml.tokens"
        if setting.startswith(("tokenizer.", "general.")):
            return setting
        return f"{self.architecture_name}.{_KEYS.get(setting, setting)}"

    def _config(self) -> dict[str, Any]:
        """Only a known architecture is taken to have the parts of a model that writes text."""
        config = {word: self.settings[key] for key, word in architectures.SETTINGS.items() if key in self.settings}
        config["model_type"] = (*self.conversion.model_types, f"gguf {self.architecture_name}")[0]
        config["tie_word_embeddings"] = "lm_head" not in self.modules
        if self.conversion.model_types:
            config["architectures"] = ["ForCausalLM"]
            config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        if isinstance(tokens := self.metadata.get("tokenizer.ggml.tokens"), Skipped):
            config["vocab_size"] = tokens.length
        layers, drafts = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
        if type(layers) is int and type(drafts) is int:
            config["num_hidden_layers"] = layers - drafts
        return config
