"""What a tokenizer makes of a text, as a GGUF file or a folder's files state it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType

from .....backends.documents import read_json
from ...files.config import Config
from ...gguf.model import GgufModel
from ...gguf.splitting import OF_GPT2, OF_LLAMA3, RULES, SINGLE_DIGITS

FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "added_tokens.json", "chat_template.jinja")

_BYTE = re.compile(r"<0x([0-7][0-9A-F])>")
_LLAMA3_PATTERN = re.compile(
    re.escape(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}")
    + r"(\{1,3\})?"
    + re.escape(r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
)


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
    start: int | None = None
    end: int | None = None
    template: str = ""


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}
    merges: list[str | tuple[str, str]] | None = None


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None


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
        {number for number, kind in kinds if kind not in (TokenType.NORMAL, TokenType.BYTE)},
        merges if is_bpe and isinstance(merges := stated("merges"), list) else None,
        scores if isinstance(scores := stated("scores"), list) else None,
        RULES.get(name) if is_bpe else f"that of a tokenizer.ggml.model of {stated('model')}",
        stated("add_bos_token"),
        stated("bos_token_id"),
        stated("eos_token_id"),
        str(model.metadata.get("tokenizer.chat_template", "")),
    )


def of_folder(folder: Path) -> Vocabulary | None:
    if (folder / "tokenizer.json").is_file():
        tokenizer = read_json(folder / "tokenizer.json", _Tokenizer)
    elif (folder / "vocab.json").is_file():
        stated = read_json(folder / "vocab.json", dict)
        tokenizer = _Tokenizer(_Model({token: number for token, number in stated.items() if type(number) is int}))
    else:
        return None
    pieces, merges = tokenizer.model.vocab, tokenizer.model.merges
    numbers = pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}
    settings = Config.read_if_there(folder / "tokenizer_config.json")
    added = {each.content: each.id for each in tokenizer.added_tokens} or _added_beside(folder, settings)
    numbers = numbers | added
    start, end = (_number_of(settings.values.get(key), numbers) for key in ("bos_token", "eos_token"))
    # Where the two files disagree, so do their loaders.
    by_the_steps = _starts_with_a_token(tokenizer.post_processor) if tokenizer.post_processor else None
    adds_a_start = {by_the_steps, settings.get("add_bos_token", bool)} - {None}
    template = folder / "chat_template.jinja"
    return Vocabulary(
        {number: token for token, number in numbers.items()},
        {each for each in (*added.values(), start, end) if each is not None},
        [each if isinstance(each, str) else _joined(each) for each in merges] if merges is not None else None,
        None,
        _splitting(tokenizer.pre_tokenizer),
        adds_a_start.pop() if len(adds_a_start) == 1 else None,
        start,
        end,
        template.read_text("utf-8", "replace") if template.is_file() else str(settings.values.get("chat_template", "")),
    )


def _added_beside(folder: Path, settings: Config) -> dict[str, int]:
    """Where a tokenizer without a tokenizer.json lists its added tokens."""
    listed = settings.section("added_tokens_decoder")
    found = {listed.section(key).need("content", str): int(key) for key in listed.values if key.isdecimal()}
    older = folder / "added_tokens.json"
    return found or (read_json(older, dict[str, int]) if older.is_file() else {})


def _number_of(token: Any, numbers: Mapping[str, int]) -> int | None:
    text = token.get("content") if isinstance(token, dict) else token
    return numbers.get(text) if isinstance(text, str) else None


def _joined(pair: tuple[str, str]) -> str:
    """As GGUF writes it, with another letter for a space within a part."""
    return " ".join(part.replace(" ", "Ġ") for part in pair)


def _steps(stage: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    steps = (stage or {}).get(key, [stage])
    return [step for step in steps if isinstance(step, dict)] if isinstance(steps, list) else []


def _starts_with_a_token(post_processor: Mapping[str, Any] | None) -> bool:
    for step in _steps(post_processor, "processors"):
        match step:
            case {"single": [{"SpecialToken": _}, *_]} | {"cls": _}:
                return True
    return False


def _splitting(pre_tokenizer: Mapping[str, Any] | None) -> str | None:
    """One of the rules that many models share."""
    match _steps(pre_tokenizer, "pretokenizers"):
        case [{"type": "Split", "pattern": {"Regex": str(pattern)}}, {"type": "ByteLevel", "use_regex": False}]:
            found = _LLAMA3_PATTERN.fullmatch(pattern)
            return found and (OF_LLAMA3 if found[1] else OF_LLAMA3 + SINGLE_DIGITS)
        case [*_, {"use_regex": False}]:
            return None
        case [{"type": "ByteLevel"}]:
            return OF_GPT2
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]:
            return OF_GPT2 + SINGLE_DIGITS
    return None
