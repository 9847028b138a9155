"""Whether the modules that the config calls quantized are those that are."""

import re
from collections.abc import Callable, Iterator

from ...reports.model import Verdict
from .flaws import Flaw
from .folder import Module
from .formats.base import Reader
from .names import last_word, layer_and_kind, parent_of, spellings
from .stored import FLOATS
from .weights import Scheme

_PLAIN_NAME = re.compile(r"[\w.]+")
_NO_LINEAR_LAYER = re.compile(r"emb|norm|conv|^w[tp]e$|^shared$|^ln|attention_bias$|token|query_feat|position", re.I)


class Configuration:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._folder = reader.folder
        self._quantized_kinds = {
            layer_and_kind(name)[1] for name, module in self._folder.modules.items() if module.is_quantized
        }
        self._expressions = {
            place: [pattern for pattern in patterns if not _PLAIN_NAME.fullmatch(pattern)]
            for place, patterns in reader.exclusions.items()
        }

    def flaws_of_quantized(self, module: Module, scheme: Scheme | None) -> Iterator[Flaw]:
        if scheme is None:
            yield Flaw("excluded-yet-quantized", "it is quantized, and the config gives it no scheme")
        for place in self._reader.exclusions:
            if pattern := self._match(place, module.name, self._reader.excludes):
                yield Flaw("excluded-yet-quantized", f"it is quantized, although {place} has {pattern}")
            elif pattern := self._match(place, module.name, self._reader.may_exclude):
                text = f"{place} has {pattern}, and a loader that matches by substring takes it for unquantized"
                yield Flaw("ambiguous-exclusion", text, Verdict.WARNING)

    def flaws_of_plain(self, module: Module) -> Iterator[Flaw]:
        weight = module.tensors.get("weight")
        if not weight or weight.dtype not in FLOATS or not (scheme := self._reader.scheme_of(module)):
            return
        places = list(self._reader.exclusions)
        silent = [
            place
            for place in places
            if not any(self._match(place, name, self._reader.may_exclude) for name in spellings(module.name))
        ]
        if (silent or not places) and self._is_taken_for_quantized(module):
            text = f"its weight is {weight.dtype}, and {silent[0] if silent else 'the config'} does not exclude it"
            yield Flaw("targeted-yet-unquantized", f"{text}, so loaders expect {scheme.label}")

    def _match(self, place: str, name: str, matches: Callable[[str, str], bool]) -> str | None:
        """A list may hold thousands of plain names, and such a one can match only as a part of the module's."""
        likely = [pattern for pattern in self._reader.exclusions[place] if pattern in name] + self._expressions[place]
        return next((pattern for pattern in likely if matches(pattern, name)), None)

    def _is_taken_for_quantized(self, module: Module) -> bool:
        """A file does not say which modules are linear layers, so names and shapes must."""
        if module.has_weight_scales:
            return True
        if layer_and_kind(module.name)[1] in self._quantized_kinds:
            return True
        parent = self._folder.modules.get(parent_of(module.name))
        return (
            self._reader.lists_every_exclusion
            and len(module.tensors["weight"].shape) == 2
            and not _NO_LINEAR_LAYER.search(last_word(module.name))
            and not self._folder.stores_weights_turned
            and "e_score_correction_bias" not in module.tensors  # DeepSeek's router is a class of its own.
            and not (parent and parent.is_quantized)  # A rotation that is stored with its layer.
        )
