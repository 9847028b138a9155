"""A run passes only if what was asked for was really judged."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import KERNELS, ROOT, assert_usage_error, backend, causes_in, results_of, samebits, task

from samebits.backends import Availability, registry
from samebits.backends.errors import UsageError
from samebits.harness.assertions import assert_conforms
from samebits.harness.subjects.raised import is_a_refusal

EVASIVE = ROOT / "tests" / "evasive_kernels.py"
FP8 = ("--recipe", "fp8", "--in-process", "--no-shrink")
NVFP4 = "nvfp4:rule=static6,block=1x16"
NORMAL = ("--cases", "normal/4x128/bf16/0")


def last_line(finished):
    return finished.out.splitlines()[-1]


@pytest.mark.parametrize("name", ["takes_zeros_only", "takes_empty_only", "takes_extremes_only"])
def test_a_kernel_that_declines_ordinary_data_does_not_pass(name):
    finished = samebits("check", f"{EVASIVE}:{name}", *FP8, "--suite", "quick")
    assert finished.code and "not tested on ordinary data" in finished.out and "PASSED" not in finished.out
    with pytest.raises(AssertionError, match="not tested on ordinary data"):
        assert_conforms(f"{EVASIVE}:{name}", "fp8", suite="quick")


def test_a_refusal_is_told_by_its_raise_even_without_a_source():
    def in_a_handler():
        try:
            raise KeyError
        except KeyError as error:
            raise NotImplementedError(
                "over several lines",
            ) from error

    def by_torch():
        torch.ones(2).to(torch.float8_e4m3fn).cumsum(0)  # This does not say raise.

    for call, refuses in ((in_a_handler, True), (lambda: exec("raise NotImplementedError"), True), (by_torch, False)):
        with pytest.raises(NotImplementedError) as raised:
            call()
        assert is_a_refusal(raised.value) == refuses


@pytest.mark.parametrize(
    "code", ["x.to(torch.float8_e4m3fn).cumsum(0)", "x.to_sparse().cumsum(0)", "x.to('meta').cpu()"]
)
def test_what_torch_lacks_is_no_refusal_in_code_without_a_source(code):
    with pytest.raises(NotImplementedError) as raised:
        exec(code, {"torch": torch, "x": torch.ones(2)})
    assert not is_a_refusal(raised.value)


def test_what_torch_has_not_implemented_is_an_error():
    finished, document = results_of("check", f"{EVASIVE}:unsupported_operation", *FP8, "--cases", "normal,zeros")
    assert (finished.code, causes_in(document)) == (1, {"exception"})


@pytest.mark.parametrize(
    "name", ["zeroes_its_input", "repeats_its_first_answer", "leaves_quietly", "sound,dequantize=decoder_declines"]
)
def test_other_ways_of_doing_nothing_fail(name):
    assert samebits("check", f"{EVASIVE}:{name}", *FP8, "--cases", "normal,every-code").code == 1


def test_each_recipe_must_be_tested():
    finished = samebits("check", f"{EVASIVE}:takes_one_recipe", *FP8, "--recipe", "fp8:pow2=true", *NORMAL)
    assert finished.code == 1 and "pow2=true" in finished.out and "not tested" in last_line(finished)


def test_a_backend_that_is_named_must_be_tested():
    backends = f"reference,{KERNELS}:correct,{KERNELS}:declines"
    finished = samebits("--backend", backends, *FP8, *NORMAL, "--require", "valid")
    assert finished.code == 1 and "declines was not tested" in last_line(finished)


def test_two_backends_that_are_wrong_alike_are_not_valid():
    pair = (f"{EVASIVE}:constant_codes", f"{EVASIVE}:constant_codes_too")
    finished, document = results_of("compare", *pair, *FP8, *NORMAL, "--require", "valid")
    assert (finished.code, document["verdict"]) == (1, "wrong")


@pytest.mark.parametrize("recipe", ["fp8", "codebook:map=nf4,block=64"])
def test_small_values_may_not_be_flushed_under_a_scale_that_holds_them(recipe):
    given = task(recipe, torch.randn(4, 128, generator=torch.Generator().manual_seed(0)) * 1e-5)
    reference = registry.load("reference")
    zeros = reference.quantize(task(recipe, torch.zeros(4, 128))).codes
    save_file({"x": given.x, "codes": zeros, "scales": reference.quantize(given).scales}, "out.safetensors")
    finished, document = results_of("judge", "out.safetensors", "--recipe", recipe)
    assert (finished.code, document["verdict"]) == (1, "wrong")


def test_an_output_that_only_an_allowance_lets_through_is_not_judged():
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    x[0, 0] = torch.nan
    arbitrary = torch.full((4, 32), 3, dtype=torch.uint8)
    save_file({"x": x, "codes": arbitrary, "scales": arbitrary[:, :2].contiguous()}, "out.safetensors")
    finished = samebits("judge", "out.safetensors", "--recipe", "nvfp4")
    assert finished.code == 2 and last_line(finished).startswith("NOTHING WAS JUDGED")


def test_an_unknown_key_is_named():
    assert "'absmax', which was not judged" in samebits("check", f"{EVASIVE}:extra_key", *FP8, *NORMAL).out


def test_allow_accepts_its_causes_and_no_other():
    check = ("check", "reference,overflow=carry,rounding=ties-away", "--recipe", NVFP4, "--in-process", "--no-shrink")
    check += ("--cases", "ties/128x256/fp32/0,saturation/128x256/bf16/0")
    assert samebits(*check, "--allow", "tie-rule").code == 1
    finished = samebits(*check, "--allow", "tie-rule,no-saturation")
    assert finished.code == 0 and "allowed" in last_line(finished)
    assert_usage_error(samebits(*check, "--allow", "tie-rul"), "tie-rule")


class Plugin:
    name, device = "plugin", "cpu"

    def availability(self):
        return Availability("1.0")

    def offers(self, recipe):
        return True

    def declines(self, task):
        return None

    def quantize(self, task):
        return registry.load("reference").quantize(task)


class OmitsStatistics(Plugin):
    def quantize(self, task):
        return replace(super().quantize(task), nested_scales=None)


class CallsItselfTrusted(Plugin):
    trusted = True

    def quantize(self, task):
        task.x.zero_()
        return super().quantize(task)


class FillsNative(Plugin):
    def quantize(self, task):
        output = super().quantize(task)
        return replace(output, codes=output.codes[:1], native={"codes": output.codes})


@pytest.mark.parametrize("plugin", [OmitsStatistics, CallsItselfTrusted, FillsNative])
def test_a_plugin_cannot_excuse_itself(plugin):
    with pytest.raises(AssertionError, match="FAILED"):
        assert_conforms(plugin(), "codebook:map=nf4,block=64,nested=true", cases="normal/128x256/bf16/0", out=None)


@pytest.mark.parametrize("method", ["availability", "offers", "declines"])
def test_a_plugin_that_raises_outside_quantize_fails_with_its_exception(method):
    broken = type("Broken", (Plugin,), {method: lambda *_: 1 / 0})
    with pytest.raises((AssertionError, UsageError), match="ZeroDivisionError"):
        assert_conforms(broken(), "mxfp4:rule=floor", cases="normal/4x128/bf16/0", out=None)


def shards(*arguments, count=2):
    for number in range(1, count + 1):
        samebits(*arguments, "--shard", f"{number}/{count}", "--json", f"{number}.json")
    return [f"{number}.json" for number in range(1, count + 1)]


SURVEY = ("--backend", f"reference,{KERNELS}:correct", *FP8, "--cases", "normal,spread", "--require", "valid")


def test_a_requirement_holds_across_shards():
    assert samebits("merge", *shards(*SURVEY)).code == 0
    finished = samebits("merge", *shards(*SURVEY, "--require-backends", f"{KERNELS}:declines"))
    assert finished.code == 1 and "declines was not tested" in finished.out


def _edit(path, change):
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda part: part["environment"].update(hardware="another"), "differ in hardware"),
        (lambda part: part["backends"][0].update(version="9.9"), "differ in reference"),
        (lambda part: part["backends"].pop(), "differ in their backends"),
        (lambda part: part.update(results=[]), "compared nothing"),
        (lambda part: part.update(interrupted=True), "was interrupted"),
        (lambda part: part.update(shard="1/2"), "Shard 2/2 is missing"),
    ],
)
@pytest.mark.slow
def test_shards_that_do_not_make_one_run_fail_and_the_json_says_so(change, complaint):
    parts = shards(*SURVEY)
    _edit(parts[1], change)
    finished, document = results_of("merge", *parts)
    assert finished.code == 1 and complaint in finished.out
    assert (document["verdict"], document["outcome"]) == ("incomplete", "failed")


def test_an_interrupted_run_keeps_its_results_and_is_not_called_valid():
    Path("k.py").write_text(
        "from user_kernels import correct\n"
        "def f(x):\n    if not x.any():\n        raise KeyboardInterrupt\n    return correct(x)\n"
    )
    finished, document = results_of("check", "k.py:f", *FP8, "--cases", "normal/4x128/bf16/0,zeros/4x128/bf16/0")
    assert finished.code and (document["verdict"], len(document["results"])) == ("incomplete", 1)


def test_a_recording_keeps_its_errors_and_refuses_a_case_that_it_lacks():
    cases = "normal/1x128/bf16/0,normal/4x128/bf16/0"
    samebits("record", f"{EVASIVE}:refuses_one_row", "--recipe", "fp8", "--cases", cases, "-o", "saved", "--in-process")
    finished, document = results_of("compare", "saved", f"{KERNELS}:correct", *FP8)
    assert (finished.code, causes_in(document)) == (1, {"exception"})
    assert_usage_error(samebits("compare", "saved", "reference", "--cases", "nromal", "--in-process"), "nromal")


def known(spec, cause, witness, more=""):
    Path("known.toml").write_text(
        f'[[difference]]\nbackend = "{spec}"\ncause = "{cause}"\nreason = "Known."\nwitness = {witness}\n{more}'
    )
    return ("--known", "known.toml", "--no-shipped", "--in-process", "--no-shrink")


@pytest.mark.parametrize(("broken", "code"), [("", 0), ("type", 1), ("text", 1)])
def test_a_known_exception_excuses_no_other(monkeypatch, broken, code):
    monkeypatch.setenv("BROKEN", broken)
    spec = f"{EVASIVE}:refuses_one_row"
    options = known(spec, "exception", '{ recipe = "fp8", case = "normal/1x128/bf16/0" }')
    cases = ("--cases", "normal/1x128/bf16/0,normal/4x128/bf16/0")
    arguments = ("--backend", f"reference,{spec}", "--recipe", "fp8", "--check", "--require", "valid")
    assert samebits(*arguments, *cases, *options).code == code


ZEROS = '{ recipe = "fp8", case = "zeros/4x128/bf16/0", against = "reference" }'


@pytest.mark.parametrize(
    ("shows", "block", "code"), [("1e-10", "1x128", 0), ("1e-12", "1x128", 1), ("1e-10", "128x128", 1)]
)
def test_a_known_dialect_covers_its_own_value_and_recipe(shows, block, code):
    spec = "reference,epsilon=1e-10"
    options = known(spec, "epsilon", ZEROS, f'shows = "{shows}"')
    backends = ("--backend", "reference", "--backend", spec)
    assert (
        samebits(
            *backends,
            "--recipe",
            f"fp8:block={block},pow2=false,element=e4m3",
            "--cases",
            "zeros/128x128/bf16/0",
            *options,
        ).code
        == code
    )


def test_a_witness_that_is_declined_is_a_finding():
    spec = f"{KERNELS}:correct"
    options = known(spec, "epsilon", ZEROS.replace("4x128", "4x100"))
    finished = samebits("--backend", f"reference,{spec}", "--recipe", "fp8", *NORMAL, "--require", "valid", *options)
    assert finished.code == 1 and "can no longer run" in finished.out


def test_a_changed_library_is_not_excused_by_what_is_known_of_the_real_one(monkeypatch):
    """Its FP8 epsilon has grown, and it no longer takes NVFP4."""
    adapter = type(backend("torchao"))
    changed = registry.load("reference,epsilon=1e-4")

    def quantize(self, task):
        if task.recipe.two_level:
            raise NotImplementedError("no longer")
        return changed.quantize(task)

    monkeypatch.setattr(adapter, "quantize", quantize)
    recipes = ("--recipe", "fp8:block=1x128,pow2=false,element=e4m3", "--recipe", NVFP4)
    finished = samebits("--backend", "reference,torchao", *recipes, "--cases", "tiny", "--in-process", "--no-shrink")
    assert (
        finished.code == 1
        and "torchao raises a block's amax to at least 1e-4" in finished.out
        and "can no longer run" in finished.out
    )


def test_our_own_backends_are_checked_for_changing_their_input(monkeypatch):
    ours = type(registry.load("reference"))
    quantize = ours.quantize

    def spoils_its_input(self, task):
        output = quantize(self, task)
        task.x.zero_()
        return output

    monkeypatch.setattr(ours, "quantize", spoils_its_input)
    _, document = results_of("check", "reference", "--recipe", NVFP4, *NORMAL, "--in-process", "--no-shrink")
    assert "modifies-input" in causes_in(document)
