"""What a tokenizer makes of a text, and how a GGUF file states that."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ...gguf.model import GgufModel
from ...gguf.splitting import RULES

_BYTE = re.compile(r"<0x([0-7][0-9A-F])>")


@dataclass(frozen=True)
class Vocabulary:
    """What is None is not stated."""

    tokens: Mapping[int, str]
    added: Collection[int] = ()
    """Those that are matched whole, before the rest of a text is split."""
    merges: list[str] | None = None
    scores: list[float] | None = None
    splitting: str | None = None
    adds_a_start: bool | None = None
    adds_an_end: bool | None = None
    adds_a_space: bool | None = None
    start: int | None = None
    end: int | None = None
    template: str = ""
    reads_bytes: bool | None = None
    lowers_the_case: bool | None = None
    class_name: str = ""


def spelt(token: str) -> str:
    """The same for the ways in which files write a space or a byte."""
    byte = _BYTE.fullmatch(token)
    return chr(int(byte[1], 16)) if byte else token.replace("▁", " ")


def of_gguf(model: GgufModel) -> Vocabulary | None:
    def stated(key: str) -> Any:
        return model.whole_value(f"tokenizer.ggml.{key}")

    tokens, types = stated("tokens"), stated("token_type")
    if not isinstance(tokens, list):
        return None
    kinds = enumerate(types if isinstance(types, list) else ())
    name = str(stated("pre") or "default")
    is_bpe = stated("model") == "gpt2"
    return Vocabulary(
        dict(enumerate(map(str, tokens))),
        added={number for number, kind in kinds if kind not in (TokenType.NORMAL, TokenType.BYTE)},
        merges=merges if is_bpe and isinstance(merges := stated("merges"), list) else None,
        scores=scores if isinstance(scores := stated("scores"), list) else None,
        splitting=RULES.get(name) if is_bpe else f"that of a tokenizer.ggml.model of {stated('model')}",
        adds_a_start=stated("add_bos_token"),
        adds_an_end=bool(stated("add_eos_token")) if is_bpe or stated("model") == "llama" else None,
        adds_a_space=stated("add_space_prefix") is not False if stated("model") == "llama" else None,
        start=stated("bos_token_id"),
        end=stated("eos_token_id"),
        template=str(model.metadata.get("tokenizer.chat_template", "")),
    )
