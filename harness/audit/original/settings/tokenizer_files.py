"""A folder's tokenizer, from whichever files hold it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from .....backends.documents import read_json
from .....backends.errors import UsageError, one_line
from .....cases.files import reading
from ...files.config import Config
from ...files.folder import VOCABULARIES
from ...gguf.splitting import OF_GPT2, OF_LLAMA3, SINGLE_DIGITS
from .vocabulary import Vocabulary

SETTINGS = "tokenizer_config.json"
FILES = (*VOCABULARIES, SETTINGS, "added_tokens.json", "chat_template.jinja")

_LLAMA3_PATTERN = re.compile(
    re.escape(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}")
    + r"(\{1,3\})?"
    + re.escape(r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
)

Steps = list[Mapping[str, Any]]


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}
    merges: list[str | tuple[str, str]] | None = None


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARIES if (folder / name).is_file()), None)


def of_folder(folder: Path) -> Vocabulary | None:
    if (file := vocabulary_file(folder)) is None:
        return None
    is_whole = file.name == "tokenizer.json"
    tokenizer = read_json(file, _Tokenizer) if is_whole else _Tokenizer(_Model(_numbers_in(file)))
    settings = Config.read_if_there(folder / SETTINGS)
    pieces, merges = tokenizer.model.vocab, tokenizer.model.merges
    added = {each.content: each.id for each in tokenizer.added_tokens} or _added_beside(folder, settings)
    numbers = pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}
    numbers = numbers | added
    start, end = (_number_of(settings.values.get(key), numbers) for key in ("bos_token", "eos_token"))
    splitting = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    before = [*_steps(tokenizer.normalizer, "normalizers"), *splitting]
    after = _steps(tokenizer.post_processor, "processors") if is_whole else None
    template = folder / "chat_template.jinja"
    return Vocabulary(
        {number: token for token, number in numbers.items()},
        added={each for each in (*added.values(), start, end) if each is not None},
        merges=None if merges is None else [each if isinstance(each, str) else _joined(each) for each in merges],
        splitting=_rule_of(splitting),
        adds_a_start=_adds_a_token(after, 0, settings.get("add_bos_token", bool)),
        adds_an_end=_adds_a_token(after, -1, settings.get("add_eos_token", bool)),
        start=start,
        end=end,
        template=_text_in(template) if template.is_file() else str(settings.values.get("chat_template", "")),
        reads_bytes=any(step.get("type") == "ByteLevel" for step in before) if is_whole else None,
        lowers_the_case=_lowers_the_case(before, settings),
        class_name=(settings.get("tokenizer_class", str) or "").removesuffix("Fast"),
    )


def _numbers_in(file: Path) -> dict[str, int]:
    if file.suffix == ".json":
        return {token: number for token, number in read_json(file, dict).items() if type(number) is int}
    tokens = _text_in(file).removesuffix("\n").split("\n") if file.suffix == ".txt" else _pieces_in(file)
    return {token: number for number, token in enumerate(tokens)}


def _text_in(file: Path) -> str:
    with reading(file):
        return file.read_text("utf-8-sig", "replace")


def _pieces_in(file: Path) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor()
    try:
        model.Load(str(file))
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{file}: it is no SentencePiece model ({one_line(error)})") from error
    return [str(model.IdToPiece(number)) for number in range(model.GetPieceSize())]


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


def _steps(stage: Mapping[str, Any] | None, key: str) -> Steps:
    steps = (stage or {}).get(key, [stage])
    return [step for step in steps if isinstance(step, dict)] if isinstance(steps, list) else []


def _adds_a_token(steps: Steps | None, place: int, stated: bool | None) -> bool | None:
    """At the place 0 or -1. None also where the steps and the setting disagree, since their loaders then do too."""

    def adds_one(step: Mapping[str, Any]) -> bool:
        match step:
            case {"single": [dict(), *_, dict()] as pieces}:
                return "SpecialToken" in pieces[place]
        return "cls" in step

    answers = {None if steps is None else any(map(adds_one, steps)), stated} - {None}
    return answers.pop() if len(answers) == 1 else None


def _lowers_the_case(steps: Steps, settings: Config) -> bool | None:
    """For a tokenizer like BERT's, transformers lets its own setting decide."""
    stated = settings.get("do_lower_case", bool)
    if not steps or (stated is not None and any("lowercase" in step for step in steps)):
        return stated
    return any(step.get("type") == "Lowercase" or step.get("lowercase") for step in steps)


def _rule_of(steps: Steps) -> str | None:
    """One of those for splitting a text that many models share."""
    match steps:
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
