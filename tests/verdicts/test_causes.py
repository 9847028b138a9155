"""Cause ids are public: each is in the catalogue, and none leaves it."""

import ast
import json
import re

from support import DATA, source_files

from samebits.backends.reference.dialects import every_knob
from samebits.cases.gemm.families import GEMM_FAMILIES
from samebits.cases.variations import VARIATIONS
from samebits.harness.judge.rules import Rule
from samebits.reports.causes import CAUSE_GROUPS, CAUSES

# Their first argument is a cause id.
CONSTRUCTORS = {
    "Attribution",
    "Cause",
    "Defect",
    "Failure",
    "Flaw",
    "KnownMistake",
    "Misreading",
    "WorkerLost",
    "_lost",
}


def is_a_gemms_id(value):
    """There, ids lie in tables too. They are the only hyphenated words besides families and variations."""
    looks_like_one = isinstance(value, str) and re.fullmatch(r"[a-z]+(-[a-z]+)+|accumulator", value)
    return looks_like_one and value not in (*GEMM_FAMILIES, *VARIATIONS)


def ids_in_the_code():
    found = {knob.name for knob in every_knob()}
    found |= {variation.cause for variation in VARIATIONS.values()}
    found |= {rule.cause for rule in Rule}
    for file in source_files():
        for node in ast.walk(ast.parse(file.read_text())):
            if "harness/gemm" in str(file) and isinstance(node, ast.Constant) and is_a_gemms_id(node.value):
                found.add(node.value)
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in CONSTRUCTORS and node.args:
                assert not isinstance(node.args[0], ast.JoinedStr), f"{file}:{node.lineno} makes up an id"
                if isinstance(node.args[0], ast.Constant):
                    found.add(node.args[0].value)
    return found


def test_the_catalogue_holds_each_id_of_the_code_once():
    assert ids_in_the_code() == set(CAUSES)
    assert sum(len(group.entries) for group in CAUSE_GROUPS) == len(CAUSES)


def test_no_released_id_is_lost():
    assert set(json.loads((DATA / "format-1" / "cause-ids.json").read_text())) <= set(CAUSES)
