"""A report is in plain words, and what it tells its reader to do works."""

import re
import shlex
from pathlib import Path

import pytest
from support import KERNELS, ROOT, backend, causes_in, results_of, samebits

from samebits.backends import Recipe
from samebits.backends.reference.dialects import contrast, every_knob
from samebits.backends.reference.formulas import LETTERS
from samebits.cases.case import FAMILY_NAMES, Case
from samebits.cases.gemm.families import GEMM_FAMILIES
from samebits.cases.variations import VARIATIONS
from samebits.harness import assert_conforms
from samebits.harness.run.known_files import shipped_entries
from samebits.reports.causes import CAUSES, CHECKPOINTS
from samebits.reports.findings import findings
from samebits.reports.model import BackendInfo, Cause, Result, Run, Verdict
from samebits.reports.wording import inputs
from samebits.reports.wording.fixes import fix_for

QUICKLY = ("--in-process", "--no-shrink")
TRUNCATING = f"{ROOT}/docs/examples/int8_kernel.py:quantize"
# A formula's letter as an operand. Only x explains itself.
BARE_LETTER = re.compile(r"(?<![\w'])[{0}] ?[*/(]|[*/] ?[{0}]\b".format("".join(set("".join(LETTERS)) - set("xrcp~"))))


def is_a_sentence(text):
    return len(text.split()) >= 3 and text[0].isupper() | text[0].isdigit() and text.endswith(".")


@pytest.mark.parametrize("knob", every_knob(), ids=lambda knob: knob.name)
def test_every_value_of_every_knob_has_a_sentence_of_its_own(knob):
    sentences = [knob.statement("it", value) for value in knob.choices]
    assert len({knob.statement("it", value) for value in knob.values}) == len(knob.values)
    for value, sentence in zip(knob.choices, sentences, strict=True):
        assert len(sentence.split()) >= 4 and not BARE_LETTER.search(sentence) and "{" not in sentence, value
        assert re.match(r"it (\w+s|never) |in it, ", sentence), value


def test_every_cause_says_what_happens_and_what_to_change():
    knobs = {knob.name for knob in every_knob()}
    for cause, entry in CAUSES.items():
        assert is_a_sentence(entry.meaning.lstrip("`").capitalize()), cause
        assert is_a_sentence(entry.fix) or cause in knobs, cause
        assert is_a_sentence(entry.harm) or cause not in CHECKPOINTS.entries, cause


def test_no_shipped_reason_holds_a_formulas_letters():
    assert not [entry.reason for entry in shipped_entries() if BARE_LETTER.search(entry.reason)]


def test_every_edge_case_and_call_variation_has_words():
    edge = {family for family in FAMILY_NAMES if Case(family, (4, 32), "bf16", 0).reach == "edge"}
    assert (inputs.CASE_FAMILIES.keys(), inputs.CALL_VARIATIONS.keys()) == (edge, VARIATIONS.keys())
    assert inputs.GEMM_CASES.keys() == GEMM_FAMILIES.keys()


@pytest.mark.parametrize(
    ("recipe", "knob", "values", "expected"),
    [
        ("nvfp4:rule=mse", "fused", ("first", "no"), "A adds the squared errors with fused multiply-adds; B rounds"),
        ("nvfp4", "scale-order", ("(b/Q)*G", "b*(G/Q)"), "amax * (global_scale / 6), where global_scale is 2688 /"),
        ("fp8:element=e5m2", "element-order", ("x*e", "x/s"), "A multiplies each element by 57344 / amax; B divides"),
        ("fp8:scale=given", "element-order", ("x*e", "x/s"), "A multiplies each element by 1 / scale"),
        ("int4:rule=minmax", "scale-order", ("b/Q", "b*(1/Q)"), "A computes the scale as range / 15"),
    ],
)
def test_a_formula_comes_with_the_recipes_own_terms(recipe, knob, values, expected):
    assert expected in contrast(Recipe.parse(recipe), knob, dict(zip("AB", values, strict=True)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"torchao": "x*((1/D)/s)", "k.py:f": "x*(1/(s*(1/G)))"}, "Change k.py:f so that it scales each element x as"),
        ({"torchao": "x*((1/D)/s)", "transformer_engine": "x*(1/(s*(1/G)))"}, "Change torchao so that"),
        ({"mlx": "T(x/s)*G", "k.py:f": "x*(G/s)"}, "Change mlx so that"),
        ({"transformer_engine": "x*(1/(s*(1/G)))", "flashinfer": "x*rcp~(s*rcp~(G))"}, "flashinfer,fast-math=false"),
    ],
)
def test_a_dialect_says_which_side_to_change(values, expected):
    cause = Cause("element-order", Verdict.DIALECT, "", shows=values)
    result = Result(
        Verdict.DIALECT, "nvfp4:rule=static6,block=1x16", "ties/4x32/bf16/0", tuple(values), causes=(cause,)
    )
    run = Run("", {}, tuple(BackendInfo(name, spec=name) for name in values), (result,))
    assert expected in fix_for(findings(run)[0], run)


def test_a_dialect_gives_the_share_of_codes_and_both_ways_on_pass():
    arguments = ("--recipe", "int8", "--cases", "normal/512x256/bf16/0", *QUICKLY)
    other = "reference,element-order=x/s"
    finished, document = results_of("compare", "reference", other, *arguments)
    codes = document["results"][0]["stages"][-1]
    told = float(re.search(r"On ordinary data, ([\d.]+)% of the codes differ", finished.out)[1])
    assert told == float(f"{100 * codes['differing'] / codes['total']:.2g}") > 0
    assert finished.out.startswith(f"FAILED: reference and {other} give different bits. Both are valid")
    option = re.search(r"add (--require \w+)", finished.out)[1]
    assert samebits("compare", "reference", other, *arguments, *option.split()).code == 0


def test_the_reference_that_a_report_names_gives_the_librarys_bits():
    backend("bitsandbytes_cpu")
    arguments = ("bitsandbytes_cpu", "--recipe", "int8", "--cases", "normal", *QUICKLY)
    finished = samebits("compare", "reference", *arguments)
    (follower,) = shlex.split(re.search(r"compare it with (.*), which does", finished.out, re.M)[1])
    assert (finished.code, samebits("compare", follower, *arguments).code) == (1, 0)


def test_the_allowance_that_a_report_names_passes_and_is_said():
    arguments = ("check", TRUNCATING, "--recipe", "int8", "--cases", "normal", *QUICKLY)
    option = re.search(r"add (--allow [\w,-]+)", samebits(*arguments).out)[1]
    allowed = samebits(*arguments, *option.split())
    assert (allowed.code, allowed.out.splitlines()[0]) == (0, "PASSED, only because --allow accepts truncation.")


def pasted(report):
    Path("samebits-known.toml").write_text(
        re.search(r"(?s)\[\[difference]].*witness = .*?}", report)[0].replace("\r", "")
    )


@pytest.mark.parametrize(
    ("backends", "recipes"),
    [
        (f"reference,{TRUNCATING}", ["int8"]),
        ("reference,reference,scale-order=b/Q,element-order=x/s", ["fp8:block=1x128,pow2=false"]),
        ("reference,torchao,modelopt", ["nvfp4:rule=static6,block=1x16", "mxfp4:rule=rceil"]),
        (f"reference,{KERNELS}:correct", ["fp8:block=1x128,pow2=false,element=e4m3"]),
    ],
)
def test_the_known_differences_that_a_report_prints_can_be_pasted(backends, recipes):
    arguments = ["--backend", backends, "--cases", "normal,zeros", "--no-shipped", "--verbose", *QUICKLY]
    arguments += [word for recipe in recipes for word in ("--recipe", recipe)]
    finished = samebits(*arguments)
    assert finished.code == 1
    pasted(finished.out)
    again = samebits(*arguments)
    assert again.code == 0, again.out


def test_one_defect_is_told_once_and_the_options_that_a_report_names_accept_all():
    arguments = ("compare", "reference", TRUNCATING, "--recipe", "int8", "--cases", "normal,saturation,zeros", *QUICKLY)
    finished, document = results_of(*arguments)
    assert {"truncation", "rounding"} <= causes_in(document) and "[rounding]" not in finished.out
    options = re.search(r"add (--require valid --allow truncation)\.", finished.out)[1]
    assert samebits(*arguments, *options.split()).code == 0


def test_a_decoder_is_blamed_by_its_own_name():
    Path("k.py").write_text(
        f"from runpy import run_path\nquantize = run_path({TRUNCATING.rpartition(':')[0]!r})['quantize']\n"
        "def decode(fields):\n    return fields['codes'].float()\n"
    )
    finished = samebits(
        "check", "k.py:quantize,dequantize=decode", "--recipe", "int8", "--cases", "every-code", *QUICKLY
    )
    assert finished.out.startswith("FAILED: k.py:decode is wrong.")


def test_an_assertion_says_how_to_go_on_in_its_own_arguments():
    with pytest.raises(AssertionError, match=r'(?s)Fix: .*pass allow="truncation"') as failure:
        assert_conforms(TRUNCATING, "int8", cases="normal", out=None)
    assert "--verbose" not in str(failure.value)
    pasted(str(failure.value))
    assert samebits("--backend", TRUNCATING, "--check", "--recipe", "int8", "--cases", "normal", *QUICKLY).code == 0


def test_a_known_fault_does_not_make_a_new_valid_difference_read_as_wrong():
    finished = samebits(
        "compare",
        "reference",
        "reference,zero-scale=unguarded,scale-order=b/Q",
        "--recipe",
        "fp8:block=1x128,pow2=false,element=e4m3",
        "--cases",
        "tiny/128x256/bf16/0",
        "--allow",
        "zero-block",
        *QUICKLY,
    )
    assert (
        "Both are valid" in finished.out.splitlines()[0]
        and finished.out.splitlines()[-1] == "FAILED: 1 dialect, 1 identical"
    )


@pytest.mark.parametrize("columns", [80, 160])
def test_prose_is_folded_between_words_and_commands_are_not(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = samebits("check", TRUNCATING, "--recipe", "int8", "--cases", "normal", *QUICKLY).out.splitlines()
    too_long = [line for line in lines if len(line) > columns]
    assert all(line.startswith("Rerun: ") or TRUNCATING in line for line in too_long)
    assert len(lines) < 50 and any(line.startswith("Rerun: ") and line.endswith("/0") for line in lines)
