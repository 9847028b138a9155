"""`quant_method: gptq` and `awq`, as AutoGPTQ, AutoAWQ, GPTQModel, optimum and auto-round write them.

The settings may stand in a file of their own too, which the producers' own loaders prefer to config.json.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import aliases, is_head, last_word, parent_of, split_expert
from ..files.wiring import WRITERS
from ..flaws import Flaw, Unreadable
from ..weight import Weight, WeightFormat
from .base import InputFactors, Reader
from .words import IntegerScheme, awq_format, gptq_format, is_by_auto_round

_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_GPTQ_FORMATS = ("gptq", "gptq_v2", "gptq_p")


def side_settings(folder: Folder) -> Config | None:
    return next((Config.read(path) for name in _SIDE_FILES if (path := folder.path / name).exists()), None)


def method_of(side: Config) -> str:
    """The first releases of AutoGPTQ and AutoAWQ did not name theirs."""
    if method := side.first(("quant_method", "method"), str):
        return method.lower()
    return "awq" if "zero_point" in side.values else "gptq"


def _rule(key: str, settings: Config, usual: IntegerScheme) -> tuple[re.Pattern[str], IntegerScheme | None]:
    """An entry of `dynamic`. It has no scheme if it leaves its modules as they are."""
    expression = settings.expression("dynamic", key.removeprefix("-:").removeprefix("+:"))
    scheme = None if key.startswith("-:") else usual.updated(settings.section("dynamic").section(key))
    return expression, scheme if scheme and scheme.bits < 16 else None


class _WordsReader(Reader):
    _usual = IntegerScheme()
    _layout_keys: tuple[str, ...] = ("checkpoint_format", "format")

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        side = side_settings(folder)
        self._stated = [settings, side] if side and side.path != settings.path else [settings]
        self._scheme = self._usual.updated(settings)
        self._check_words(settings)
        self._formats = {self._scheme: self._format_for(self._scheme)}
        self._has_a_quantized_head = bool(settings.get("lm_head", bool))
        self._rules = [_rule(key, settings, self._scheme) for key in settings.section("dynamic").values]
        self._formats |= {scheme: self._format_for(scheme) for _, scheme in self._rules if scheme}

    @abstractmethod
    def _format_for(self, scheme: IntegerScheme) -> WeightFormat: ...

    @abstractmethod
    def _layout_in(self, settings: Config) -> str: ...

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        scheme = self._scheme_of(module.name)
        return self._formats[scheme] if scheme else None

    def demands(self, name: str) -> bool:
        return is_head(name) and self._has_a_quantized_head and not self.folder.architecture.ties_embeddings

    def targets_the_head(self) -> bool:
        return self._has_a_quantized_head

    def refusals(self) -> Iterator[tuple[str, str]]:
        for settings in self._stated:
            layouts = {key: text.lower() for key in self._layout_keys if (text := settings.get(key, str))}
            if len(set(layouts.values())) > 1:
                stated = " and ".join(f"{key} is {layout}" for key, layout in layouts.items())
                yield "format", f"in {settings.path.name} {stated}, and loaders read either"
        ours, theirs = self._as_stated(self._stated[0]), self._as_stated(side := self._stated[-1])
        for key in (key for key in ours if ours[key] != theirs[key]):
            stated = f"it is {ours[key]} in config.json and {theirs[key]} in {side.path.name}"
            yield key, f"{stated}, and loaders read either"

    def _as_stated(self, settings: Config) -> dict[str, Any]:
        others = {"format": self._layout_in(settings), "dynamic": settings.get("dynamic", dict) or None}
        return asdict(self._scheme.updated(settings)) | others

    def _scheme_of(self, name: str) -> IntegerScheme | None:
        """The first rule in `dynamic` that matches decides."""
        if is_head(name) and not self._has_a_quantized_head:
            return None
        names = aliases(name)
        return next((scheme for rule, scheme in self._rules if any(map(rule.match, names))), self._scheme)

    def _check_words(self, settings: Config) -> None:
        if (dtype := (settings.get("pack_dtype", str) or "int32").removeprefix("torch.")) != "int32":
            raise settings.unknown(f"{self.name} in words of {dtype}", "words of int32")


class GptqReader(_WordsReader):
    name = "GPTQ"

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self._in_a_block = tuple(settings.nested_texts("modules_in_block_to_quantize"))
        if any(each.values.get("rotation") for each in self._stated):
            self.unknown_change = "GPTQModel's rotation"

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        name = module.name
        is_listed = not self._in_a_block or is_head(name) or name.endswith(self._in_a_block)
        is_listed = is_listed or any(part in each for each in aliases(name) for part in self._in_a_block)
        return super().format_of(module) if is_listed else None

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        weights = super().weights(module, format)
        if weights[0].groups and not format.needs:
            text = "g_idx permutes its columns, and desc_act is false, so vLLM and most kernels pass over it"
            raise Unreadable(Flaw("unusable-config", text))
        return weights

    def _format_for(self, scheme: IntegerScheme) -> WeightFormat:
        settings = self._settings
        layout = self._layout_in(settings)
        if layout not in _GPTQ_FORMATS:
            raise settings.unknown(f"GPTQ's format {layout}", ", ".join(_GPTQ_FORMATS))
        planes = layout == "gptq_p" or (scheme.bits > 4 and not is_by_auto_round(settings))
        format = gptq_format(scheme, settings, minus_one=layout == "gptq", planes=planes)
        is_by_gptqmodel = "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower()
        return replace(format, storage=replace(format.storage, zero_points_borrow=is_by_gptqmodel))

    def _layout_in(self, settings: Config) -> str:
        if settings.get("is_marlin_format", bool):
            return "marlin"
        return (settings.first(self._layout_keys, str) or "gptq").lower()


class AwqReader(_WordsReader):
    name = "AWQ"
    _usual = IntegerScheme(4, 128, sym=False)
    _layout_keys = ("version", "format", "checkpoint_format")

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("modules_to_not_convert",))

    def may_convert(self, name: str) -> bool:
        """transformers converts every linear layer that it builds."""
        return not self.folder.architecture.is_draft(name)

    def vllm_excludes(self, pattern: str, name: str) -> bool:
        """It asks once for all of a layer's experts."""
        expert = split_expert(name)
        return pattern in (expert[0] if expert and "experts" not in pattern else name)

    def input_factors(self, name: str) -> InputFactors | None:
        """Where no weight can take the factors of an MLP's last one, AutoAWQ divides the activation by them."""
        beside = (self.folder.modules[each] for each in self.folder.children[parent_of(name)])
        activation = next((module for module in beside if module.scales_an_activation), None)
        if activation is None or not WRITERS.fullmatch(last_word(name)):
            return None
        return InputFactors(activation.tensors["scales"].read().float().reciprocal(), activation.name)

    def _format_for(self, scheme: IntegerScheme) -> WeightFormat:
        if (layout := self._layout_in(self._settings)) != "gemm":
            raise self._settings.unknown(f"AWQ's version {layout}", "gemm")
        return awq_format(scheme, self._settings)

    def _layout_in(self, settings: Config) -> str:
        if "llm" in (backend := settings.get("backend", str) or ""):
            return backend
        return (settings.first(self._layout_keys, str) or "gemm").lower()
