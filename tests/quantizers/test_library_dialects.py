"""The reference, in each library's dialect, against the library itself. On a GPU these cover its kernels too."""

import math

import pytest
import torch
from support import backend, causes_in, device_of, marked, results_of, task

from samebits.backends import Recipe, reference, registry
from samebits.backends.adapters.base import Adapter
from samebits.backends.reference.codebook import load_with_scales
from samebits.backends.reference.dialects import knobs_for, settle, without_defects
from samebits.backends.reference.libraries import WITHOUT_ADAPTERS, check_conditions
from samebits.backends.spec.recipes import expand
from samebits.cases.suites import COMMON_RECIPES, SUITES
from samebits.harness.diagnosis.dialect.observation import Observation
from samebits.harness.judge.blocks import judge_blocks
from samebits.harness.judge.fused.intermediate import with_intermediate
from samebits.harness.judge.fused.intervals import bounds
from samebits.harness.judge.nested import layers
from samebits.harness.run.plan import named_recipes

LIBRARIES = [name for name in registry.BUILT_IN if name != "reference" and not name.startswith("inhouse")]
RECIPES = named_recipes(["nvfp4", "mxfp4", "fp8:element=e4m3", "codebook:block=64,nested=false", *COMMON_RECIPES])
RECIPES += [recipe for recipe in named_recipes(["all"]) if recipe not in expand(recipe.family)]
RECIPES.append(Recipe.parse("fp8:block=tensor,scale=given,before=rmsnorm"))

# Defects that leave an exact mark, and that no knob describes: a wrapped exponent, and an overflowed one.
BEYOND_THE_KNOBS = {("mlx", "tiny"), ("mlx", "smallest"), ("compressed_tensors", "largest")}


@pytest.mark.parametrize("condition", ["mxfp4", "mx rciel", "nvfp4 on gpu", "fp8 4bit", "nvfp4 exact-math"])
def test_a_misspelt_condition_stops_its_adapter_at_import(condition):
    with pytest.raises(ValueError, match=f"Mine have the condition '{condition.split()[-1]}'"):
        type("Mine", (Adapter,), {"dialects": {"fp8 1x256 on cuda": {}, condition: {}}})


def test_the_conditions_of_libraries_without_an_adapter_are_spelt_right():
    for name, table in WITHOUT_ADAPTERS.items():
        check_conditions(table, name)


@pytest.mark.parametrize("name", [marked(name) for name in LIBRARIES])
def test_its_dialect_gives_its_bits_and_without_its_defects_the_valid_ones(name):
    library, compared = backend(name), 0
    device = device_of(library)
    for recipe in filter(library.offers, RECIPES):
        for case in SUITES["quick"].cases(recipe, 5, False):
            given = case.task(recipe, device)
            if library.declines(given) or (name, recipe["block"], given.grid.rows) == (
                "torchao_inference",
                "column",
                1,
            ):
                continue  # The second raises, as its known differences say.
            scales = None
            if recipe.nested:
                scales = load_with_scales(given.blocks, settle(recipe, library.dialect(recipe, device)))[2][:, 0]
            output = library.quantize(given)
            if recipe.transform:
                placement = settle(recipe, library.dialect(recipe, device))["placement"]
                given = with_intermediate(given, output, placement, bounds(given, placement))
            for layer in layers(given, output, scales):
                seen, dialect = Observation.of(layer.task, layer.output), library.dialect(layer.task.recipe, device)
                if recipe.scheme == "mx" and (name, case.family) in BEYOND_THE_KNOBS:
                    seen = seen[(judge_blocks(seen.evidence) == 0).nonzero()[:, 0]]
                assert seen.follows(dialect).all(), (str(recipe), case.id)
                compared += len(seen)
                # Where the library is wrong, its dialect without the defects is not, short of float32's limits.
                mended = seen[judge_blocks(seen.evidence).nonzero()[:, 0]].redone(
                    without_defects(layer.task.recipe, dialect)
                )
                assert case.family in ("smallest", "largest") or not judge_blocks(mended.evidence).any(), (
                    str(recipe),
                    case.id,
                )
    assert compared


EDGE_BLOCKS = [
    [6, -0.0, -0.1],
    [0, 0, 0],
    [0.004, -0.004],
    [8.7 * 2**-9, -8.7 * 2**-9],
    [math.nan, 1, -1],
    [math.inf, 1, -1],
]


@pytest.mark.parametrize("name", ["fouroversix_torch", "transformer_engine_ref", "torchao"])
@pytest.mark.parametrize("block", EDGE_BLOCKS, ids=str)
def test_edge_blocks_nan_and_inf_included(name, block):
    library, given = backend(name), task("nvfp4", [[*block, *[0] * (16 - len(block)), 2688, *[1] * 15]])
    seen = Observation.of(given, library.quantize(given), torch.arange(2))
    expected = seen.redone(library.dialect(given.recipe, "cpu"))
    scales, codes = seen.differences(expected)
    # A NaN quotient's sign bit depends on the processor, and a code made from one inherits it.
    unsigned = (seen.evidence.codes ^ expected.evidence.codes) & 7 != 0
    assert not scales.any() and not (codes if given.amax.isfinite() else unsigned).any()


def test_a_library_dialect_leaves_out_the_defects_unless_asked():
    given = task("nvfp4", [[8.7 * 2**-9, *[0] * 15, 2688]])
    codes = [
        registry.load(f"reference,dialect=fouroversix_torch{more}").quantize(given).codes[0, 0]
        for more in ("", ",overflow=carry")
    ]
    assert codes == [7, 8]
    assert reference.quantize(given, {"scale-floor": "2^-6"}).scales[0, 0] == 8


EXPLAINED = {
    ("fouroversix_torch", "nvfp4:rule=mse,block=1x16"): {"overflow": "carry", "negative-zero": "dropped-if-exact"},
    ("fouroversix_torch", "mxfp4"): {"byte-0-multiplier": "inf"},
    ("transformer_engine_ref", "nvfp4:rule=static6,block=1x16"): {
        "scale-order": "b*(G*(1/Q))",
        "zero-scale-codes": "saturated",
    },
    ("transformer_engine_ref", "nvfp4:rule=mae,block=16x16"): {"summation": "sequential", "row-summation": "halves"},
    ("torchao", "nvfp4"): {"element-order": "x*((1/D)/s)", "scale-floor": "2^-6"},
    ("torchao", "mxfp8:rule=rceil,element=e4m3"): {"byte-0-multiplier": "1"},
    ("torchao", "fp8:block=1x128,element=e4m3"): {"epsilon": "1e-12", "scale-order": "1/(Q/b)"},
    ("bitsandbytes_cpu", "codebook:map=dynamic,block=256,nested=false"): {"search": "grid"},
    ("bitsandbytes_cpu", "codebook:map=nf4,block=64,nested=true"): {"search": "ties-down", "mean": "torch"},
    ("bitsandbytes", "codebook:map=dynamic,block=256,nested=false"): {"search": "ties-even-index"},
    ("bitsandbytes", "codebook:map=nf4,block=64,nested=false"): {"search": "thresholds"},
    ("transformer_engine", "fp8:block=1x128,pow2=false,element=e4m3"): {"scale-order": "1/(Q/b)", "epsilon": "0"},
    ("flashinfer", "fp8:block=1x128,pow2=false,element=e4m3"): {
        "scale-order": "b/Q",
        "element-order": "x/s",
        "epsilon": "1e-10",
    },
    ("flashinfer_host", "mxfp8"): {"byte-0-multiplier": "0"},  # It is 1, which gives the same bits.
    ("fouroversix_triton", "nvfp4:rule=mae,block=16x16"): {"row-summation": "warps"},
    ("fouroversix_triton", "mxfp4"): {"code-scale": "rcp~(byte)"},
    ("torchao_triton", "fp8:block=1x128"): {"epsilon": "1e-12"},
    ("vllm", "int8:block=1x128"): {"rounding": "truncate"},
    ("modelopt", "nvfp4:rule=static6,block=1x16,scale=given"): {"element-order": "x/(s*D)", "scale-floor": "2^-9"},
    ("compressed_tensors", "int4:rule=minmax,block=1x32"): {"scale-type": "input", "shift": "before-rounding"},
    ("inhouse_triton", "mxfp4:rule=floor"): {"byte-0-multiplier": "2^127"},
    ("inhouse_cuda", "nvfp4:rule=static6,block=1x16"): {"scale-order": "(b/Q)*G"},
}


@pytest.mark.parametrize(("name", "recipe"), EXPLAINED)
@pytest.mark.slow
def test_explain_recovers_the_dialect_from_probes_alone(name, recipe):
    backend(name)
    finished, document = results_of("explain", name, "--recipe", recipe, "--in-process")
    (found,) = document["explanations"]
    values = {setting["knob"]: setting["value"] for setting in found["settings"]}
    assert finished.code == 0 and "Confirmed" in finished.out, finished.out
    assert found["fresh_blocks"] > 1000 and values.items() >= EXPLAINED[name, recipe].items(), finished.out


@pytest.mark.slow
def test_explain_settles_a_summation_order_that_few_blocks_show():
    recipe = "nvfp4:rule=mae,block=16x16"
    finished, _ = results_of("explain", "reference,dialect=fouroversix_triton", "--recipe", recipe, "--in-process")
    assert finished.code == 0 and "summation=runs-of-16-bytes,row-summation=warps' gives" in finished.out


def test_the_mx_scale_floor_looks_at_the_quotient_as_the_dialect_rounds_it():
    given = task("mxfp4:rule=rceil", [[3 * 2.0**-149, *[0] * 31]])  # A sixth of it is half the smallest subnormal.
    methods = ("bits(b/Q)", "bits(b*(1/Q))")
    outputs = [reference.quantize(given, {"scale-floor": "2^-126-if-b>0", "exponent-method": m}) for m in methods]
    assert [output.scales.item() for output in outputs] == [0, 1]


@pytest.mark.parametrize("knob", ["input=flush-subnormals", "stored-amax=1-if-b=0"])
def test_a_nested_codebook_is_explained_through_the_scales_that_it_does_not_store(knob):
    arguments = ("--recipe", "codebook:map=nf4,block=64,nested=true", "--cases", "tiny,smallest", "--require", "valid")
    finished, document = results_of("compare", "reference", f"reference,{knob}", *arguments, "--in-process")
    assert finished.code == 0 and causes_in(document) == {knob.partition("=")[0]}


def test_explain_says_unexplained_when_no_dialect_fits(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from user_kernels import correct\n\ndef quantize(x):\n    return correct(x.float() * 1.01)\n"
    )
    finished, _ = results_of("explain", "odd.py:quantize", "--recipe", "fp8", "--in-process")
    assert finished.code == 1 and "unexplained" in finished.out and "Confirmed" not in finished.out


def test_every_library_dialect_uses_real_knobs_and_values():
    for name, entries in registry.library_dialects().items():
        for knob, value in (item for dialect in entries.values() for item in dialect.items()):
            choices = {
                choice
                for r in RECIPES + named_recipes(["mxfp8"])
                if knob in knobs_for(r)
                for choice in knobs_for(r)[knob].choices
            }
            assert value in choices, (name, knob)


def test_explain_names_no_defect_that_fits_a_few_blocks_by_chance(tmp_path):
    """Its multiplier is a few ulps low, as no knob describes. Another tie rule happens to mend some blocks."""
    (tmp_path / "odd.py").write_text("""
import torch
from unittest import mock
from samebits.backends import Task, reference
from samebits.backends.reference.nvfp4_orders import ELEMENT_ORDERS, Multiply

def multiplier(s, t):
    return ((t.G / s).view(torch.int32) & ~7).view(torch.float32)

def quantize(x, recipe):
    with mock.patch.dict(ELEMENT_ORDERS, {"x*(1/(s*(1/G)))": Multiply(multiplier)}):
        output = reference.quantize(Task(recipe, x), {})
    return {"codes": output.codes, "scales": output.scales}
""")
    finished, _ = results_of("explain", "odd.py:quantize,dtypes=bf16+fp16", "--recipe", "nvfp4", "--in-process")
    assert finished.code == 1 and "unexplained" in finished.out and "DEFECT" not in finished.out, finished.out
