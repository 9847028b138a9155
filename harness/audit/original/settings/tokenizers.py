"""Whether a text gives the checkpoint the same tokens as it gives the original."""

import filecmp
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from .....reports.model import Verdict
from .....reports.words import count
from ...files.folder import Folder
from ...flaws import Flaw, setting_named
from ...gguf.model import GgufModel
from ...gguf.splitting import SINGLE_DIGITS
from .tokenizer_files import FILES, SETTINGS, of_folder, vocabulary_file
from .vocabulary import Vocabulary, of_gguf, spelt
from .words import shown

_WITH_BYTES = re.compile(r"(GPT2|GPTNeoX|Qwen2|Roberta|Bart|Cohere)Tokenizer")
_WITHOUT_BYTES = re.compile(r"((Code)?Llama|Gemma|T5|(Distil)?Bert|XLMRoberta)Tokenizer")
_WORD = re.compile(r"[Ġ▁]?[A-Za-z]+")
_DIGITS = re.compile(r"Ġ?[0-9]{2,}")


def changed_tokenizer(ours: GgufModel | Path, theirs: GgufModel | Path) -> Iterator[tuple[str, Flaw]]:
    """Nothing, unless both have one. People often save a model without it."""
    if isinstance(ours, Path) and isinstance(theirs, Path) and _have_the_same_files(ours, theirs):
        return
    our_own, their_own = (of_folder(each) if isinstance(each, Path) else of_gguf(each) for each in (ours, theirs))
    if their_own and not our_own and isinstance(ours, Path) and (ours / SETTINGS).exists():
        text = "no file of tokens lies beside it, so transformers builds a tokenizer without any, or stops"
        yield setting_named("all", SETTINGS), _flaw(text)
    if not our_own or not their_own:
        return
    flaws = [*_of_tokens(our_own, their_own), *_of_merges(our_own, their_own), *_of_ends(our_own, their_own)]
    if isinstance(ours, Path):
        flaws += _of_preparing(our_own, their_own)
        file = (vocabulary_file(ours) or ours).name
        yield from ((setting_named(key, SETTINGS if key == "tokenizer_class" else file), flaw) for key, flaw in flaws)
    else:
        flaws += _of_splitting(our_own, their_own)
        if isinstance(theirs, Path) and (kind := ours.metadata.get("tokenizer.ggml.model")) in ("t5", "bert", "rwkv"):
            flaws.append(("model", _flaw(f"it is {kind}, which the converter never writes for this architecture")))
        yield from ((setting_named(f"tokenizer.ggml.{key}"), flaw) for key, flaw in flaws)


def note_on_tokenizers(ours: Folder, theirs: Folder) -> str | None:
    """Where only one of the two has one."""
    ours_has, theirs_has = (
        "tokenizer.ggml.tokens" in each.metadata if isinstance(each, GgufModel) else bool(vocabulary_file(each.path))
        for each in (ours, theirs)
    )
    if ours_has == theirs_has:
        return None
    return f"The tokenizers were not compared, since the {'original' if ours_has else 'checkpoint'} has none."


def _have_the_same_files(one: Path, other: Path) -> bool:
    present = [name for name in FILES if (one / name).exists() or (other / name).exists()]
    return filecmp.cmpfiles(one, other, present, shallow=False)[0] == present


def _of_tokens(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Flaw]]:
    """Publishers rename the added tokens that a model does not use, and add some for padding."""

    def is_used(number: int) -> bool:
        return number in (theirs.start, theirs.end) or theirs.tokens[number] in theirs.template

    unlike = (number for number, token in theirs.tokens.items() if ours.tokens.get(number) != token)
    changed = [each for each in sorted(unlike) if spelt(ours.tokens.get(each, "")) != spelt(theirs.tokens[each])]
    needed = [number for number in changed if number not in theirs.added or is_used(number)]
    if numbers := needed or changed:
        token = ours.tokens.get(numbers[0])
        text = f"token {numbers[0]} is {'missing' if token is None else shown(token)}"
        text += f", and the original's is {shown(theirs.tokens[numbers[0]])} ({count(len(changed), 'token')} in all)"
        yield "tokens", _flaw(text, is_wrong=bool(needed))
    whole = (number for number in sorted(theirs.added) if number in theirs.tokens and is_used(number))
    if (split := next((each for each in whole if each not in ours.added), None)) is not None and not needed:
        text = f"{shown(theirs.tokens[split])} is an ordinary token, and in the original it is matched whole"
        yield "token_type", _flaw(text, is_wrong=theirs.tokens[split] in theirs.template)
    words = (
        each for each in sorted(ours.added) if each not in theirs.added and _WORD.fullmatch(theirs.tokens.get(each, ""))
    )
    if (word := next(words, None)) is not None and not needed:
        yield (
            "token_type",
            _flaw(f"{shown(theirs.tokens[word])} is a special token, and in the original an ordinary one"),
        )


def _of_merges(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Flaw]]:
    lists = (("merges", ours.merges, theirs.merges), ("scores", ours.scores, theirs.scores))
    for key, our_list, their_list in lists:
        if our_list is not None and their_list is not None and our_list != their_list:
            pairs = enumerate(zip_longest(our_list, their_list))
            number, (one, other) = next(each for each in pairs if each[1][0] != each[1][1])
            text = f"number {number} of its {len(our_list):,} is {shown(one)}"
            yield key, _flaw(f"{text}, and that of the original's {len(their_list):,} is {shown(other)}")


def _of_ends(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Flaw]]:
    """A model that was trained with a first token can be useless without it. A needless one does little harm."""
    if theirs.adds_a_start and ours.adds_a_start is False:
        yield "add_bos_token", _flaw("it is false, and the original's tokenizer starts each text with a token")
    elif ours.adds_a_start and theirs.adds_a_start is False:
        yield "add_bos_token", _flaw("it is true, and the original's tokenizer adds no such token", is_wrong=False)
    if ours.adds_an_end and theirs.adds_an_end is False:
        yield "add_eos_token", _flaw("it is true, so each prompt ends the text, and the original's does not")
    if {ours.adds_a_space, theirs.adds_a_space} == {True, False}:
        yield "add_space_prefix", _flaw(f"it is {shown(ours.adds_a_space)}, and the original's is not")
    if theirs.adds_a_start and None not in (ours.start, theirs.start) and ours.start != theirs.start:
        yield "bos_token_id", _flaw(f"it is {shown(ours.start)}, and the original's is {shown(theirs.start)}")
    if None not in (ours.end, theirs.end) and ours.end != theirs.end:
        text = f"it is {shown(ours.end)}, and the original's is {shown(theirs.end)}"
        yield "eos_token_id", _flaw(text, is_wrong=False)


def _of_preparing(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Flaw]]:
    """transformers rewrites these steps as it saves a tokenizer, so only what they do in the large is compared."""
    traits = (
        ("pre_tokenizer", "turns a text into bytes", ours.reads_bytes, theirs.reads_bytes),
        ("normalizer", "lowers a text's case", ours.lowers_the_case, theirs.lowers_the_case),
    )
    for key, doing, our_own, their_own in traits:
        if {our_own, their_own} == {True, False}:
            yield key, _flaw(f"only the {'checkpoint' if our_own else 'original'}'s {doing}")
    unfit = _WITHOUT_BYTES if theirs.reads_bytes else _WITH_BYTES
    if theirs.reads_bytes is not None and ours.class_name != theirs.class_name and unfit.fullmatch(ours.class_name):
        text = (
            f"it is {ours.class_name}, from which transformers 5 builds another kind of tokenizer than the original's"
        )
        yield "tokenizer_class", _flaw(text)


def _of_splitting(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Flaw]]:
    """How digits are split matters only if some token holds two."""
    if not ours.splitting or not theirs.splitting or ours.splitting == theirs.splitting:
        return
    differ_in_digits = ours.splitting.removesuffix(SINGLE_DIGITS) == theirs.splitting.removesuffix(SINGLE_DIGITS)
    if not differ_in_digits or any(_DIGITS.fullmatch(token) for token in theirs.tokens.values()):
        text = f"its rule for splitting a text is {ours.splitting}, and the original's is {theirs.splitting}"
        yield "pre", _flaw(text)


def _flaw(text: str, is_wrong: bool = True) -> Flaw:
    return Flaw("changed-tokenizer", text, Verdict.WRONG if is_wrong else Verdict.WARNING)
