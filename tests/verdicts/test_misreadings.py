"""Kernels, decoders and checkpoints share one list of misreadings, and a user is told every option at once."""

from dataclasses import replace

import pytest
import torch
from producers import findings, tensors_of
from safetensors.torch import save_file
from support import assert_usage_error, check_run, samebits, task
from zoo import causes

from samebits.backends import Recipe, Task, reference
from samebits.backends.native.misreadings import misreadings
from samebits.backends.native.options import read_form
from samebits.backends.native.scale_storage import Frame
from samebits.backends.spec.grid import Grid
from samebits.reports.causes import LAYOUTS

MODULE = "model.layers.1.self_attn.q_proj"
SHAPE = (256, 256)
CASE = "rows/256x256/bf16/0"
ROLES = {"codes": "weight_packed", "scales": "weight_scale", "zero_points": "weight_zero_point"}
FORMATS = {
    "MXFP4A16": ("mxfp4:rule=even", {"packed": "low"}),
    "W4A16_ASYM": ("int4:rule=minmax,block=1x128", {"packed": "int32", "unsigned": True}),
}

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def frame_of(recipe):
    return Frame(Recipe.parse(recipe), Grid.of(Recipe.parse(recipe), SHAPE))


PLANTED = [
    pytest.param(preset, misreading, id=f"{preset}-{misreading.text}")
    for preset, (recipe, options) in FORMATS.items()
    for misreading in misreadings(read_form(options).storage, frame_of(recipe))
]


def miswritten(misreading, output, frame):
    """In the declared shapes."""
    declared = misreading.declared.write(output, frame)
    return {name: each.reshape(declared[name].shape) for name, each in misreading.storage.write(output, frame).items()}


def test_every_cause_of_a_misreading_is_planted():
    others = {"misplaced-scales", "misplaced-codes", "local-amax", "given-scale", "other-recipe", "undeclared-form"}
    assert {each.values[1].cause for each in PLANTED} == LAYOUTS.entries.keys() - others


@pytest.mark.parametrize(("preset", "misreading"), PLANTED)
def test_a_misreading_gets_one_cause_in_a_kernel_a_decoder_and_a_checkpoint(shelf, preset, misreading):
    recipe, options = FORMATS[preset]
    frame = frame_of(recipe)

    def sound(x):
        if x.shape != SHAPE:
            raise NotImplementedError
        return reference.quantize(Task(frame.recipe, x), {})

    def decoder(tensors):
        output = misreading.storage.read({name: each.flatten() for name, each in tensors.items()}, frame)
        return reference.dequantize(task(recipe, CASE), output)

    in_a_kernel = check_run(lambda x: miswritten(misreading, sound(x), frame), recipe, cases=CASE, **options)
    in_a_decoder = check_run(
        lambda x: misreading.declared.write(sound(x), frame), recipe, cases=CASE, dequantize=decoder, **options
    )

    folder = shelf.copy_of(f"llama compressed_tensors {preset}")
    with tensors_of(folder) as tensors:
        names = {field: f"{MODULE}.{role}" for field, role in ROLES.items() if f"{MODULE}.{role}" in tensors}
        output = misreading.declared.read({field: tensors[name] for field, name in names.items()}, frame)
        if misreading.storage.inverse:
            output = replace(output, narrow_scales=None)
        tensors |= {names[field]: each for field, each in miswritten(misreading, output, frame).items()}
    code, in_a_checkpoint = findings(folder, shelf["llama"])

    assert causes(in_a_kernel) == causes(in_a_decoder) == {misreading.cause}
    # An exponent that is far off also shows without the original.
    assert (code, in_a_checkpoint - {(MODULE, "implausible-scale")}) == (1, {(MODULE, misreading.cause)})


def options_in(text):
    return dict(word.split("=") for word in text.split(",") if word)


def kernel_in(words, recipe, finish=lambda tensors: tensors):
    form = read_form(options_in(words))

    def kernel(x):
        given = Task.of(Recipe.parse(recipe), x)
        output = reference.quantize(given, {})
        tensors = finish(form.write(output, given))
        return tuple(tensors[name] for name in form.returns) if form.returns else tensors

    return kernel


def advice_in(run):
    return {cause.text.rpartition("; ")[2] for result in run.results for cause in result.causes}


@pytest.mark.parametrize(
    ("words", "recipe", "declared", "advice"),
    [
        (
            "scales=128x4,packed=low",
            "mxfp4:rule=rceil",
            "",
            "scales=128x4,packed=low and use --recipe mxfp4:rule=rceil",
        ),
        ("scales=transposed,inverse=true", "fp8", "", "scales=transposed,inverse=true"),
        ("scales=amd,packed=gguf", "mxfp4", "", "scales=amd,packed=gguf"),
        ("scales=padded,packed=low,align=64", "nvfp4", "", "scales=padded,packed=low,align=64"),
        ("unsigned=true,packed=awq", "int4:rule=minmax,block=1x32", "", "unsigned=true,packed=awq"),
        ("packed=high,returns=codes+scales+global_scale", "nvfp4", "", "packed=high,returns=codes+scales+global_scale"),
        ("scales=8x4,packed=high", "mxfp4", "packed=low", "scales=8x4,packed=high in place of packed=low"),
        (
            "scales=transposed,zero_points=linear",
            "int8:rule=minmax,block=1x32",
            "scales=transposed",
            "zero_points=linear",
        ),
    ],
)
def test_one_line_gives_every_option_that_is_missing(words, recipe, declared, advice):
    kernel = kernel_in(words, recipe)
    cases = "normal/256x512/bf16/0,outliers/37x201/bf16/0"
    run = check_run(kernel, recipe.removesuffix(":rule=rceil"), cases=cases, **options_in(declared))
    lines = {line.partition("declare ")[2] for line in advice_in(run)}
    assert lines == {advice}
    assert check_run(kernel, recipe, cases=cases, **options_in(words)).verdict == "valid"


def test_a_kernel_that_is_wrong_in_any_form_is_not_promised_a_pass():
    kernel = kernel_in("packed=low", "mxfp4", lambda tensors: tensors | {"scales": tensors["scales"] + 1})
    run = check_run(kernel, "mxfp4", cases="normal/128x256/bf16/0")
    assert advice_in(run) == {"declare packed=low to have it read, which will show another fault"}


@pytest.mark.parametrize(
    ("words", "recipe", "named"),
    [
        ("unsigned=true,packed=int32", "int4:rule=minmax,block=1x32", "int4:block=1x32"),
        ("scales=128x4,packed=gguf,align=512", "mxfp4:rule=even", "mxfp4"),
        ("align=512", "fp8:block=128x128,pow2=false,element=e5m2", "fp8:block=128x128"),
    ],
)
def test_the_line_also_finds_a_recipe_under_which_the_bytes_are_read_in_another_way(words, recipe, named):
    run = check_run(kernel_in(words, recipe), named, cases="outliers/37x201/bf16/0")
    assert advice_in(run) == {f"it is valid if you declare {words} and use --recipe {recipe}"}


@pytest.mark.parametrize("named", ["fp8:block=1x128", "fp8:block=128x128"])
def test_exponents_in_words_are_told_that_their_scales_are_powers_of_two(named):
    recipe = f"{named},pow2=true,element=e4m3"
    run = check_run(kernel_in("scales=ue8m0", recipe), named, cases="normal/6x640/bf16/0")
    assert advice_in(run) == {f"it is valid if you use --recipe {recipe}"}


def test_codes_under_given_scales_are_told_their_packing():
    recipe = Recipe.parse("int4:rule=minmax,block=1x32,scale=given")

    def kernel(x, scales, zero_points):
        given = Task(recipe, x, scales=scales, zero_points=zero_points)
        return read_form({"packed": "int32"}).write(reference.quantize(given, {}), given)["codes"]

    run = check_run(kernel, str(recipe), cases="normal/8x256/bf16/0")
    assert advice_in(run) == {"it is valid if you declare packed=low"}  # Words hold nibbles as bytes do.


def test_stale_padding_is_not_advised_away():
    def stale(tensors):
        tensors["codes"][:, -1] = tensors["codes"][:, -1].where(tensors["codes"][:, -1] != 0, 0x7F)
        return tensors

    run = check_run(kernel_in("align=128", "mxfp8", stale), "mxfp8", cases="normal/5x160/bf16/0")
    assert advice_in(run) == {"declare align=128 to have it read, which will show another fault"}


@pytest.mark.parametrize(("point", "verdict"), [(8, "valid"), (7, "error")])
def test_zero_points_beside_a_symmetric_recipe_must_stand_for_zero(point, verdict):
    def finish(tensors):
        return tensors | {"zero_points": torch.full_like(tensors["scales"], point, dtype=torch.uint8)}

    kernel = kernel_in("packed=low,unsigned=true", "int4:block=1x32", finish)
    run = check_run(kernel, "int4:block=1x32", cases="normal/8x256/bf16/0", packed="low", unsigned=True)
    assert run.verdict == verdict


@pytest.mark.parametrize(
    ("recipe", "byte", "verdict"),
    [("int8", 0, "valid"), ("int8", 128, "valid"), ("int8", 5, "wrong"), ("int8:rule=minmax", 5, "valid")],
)
def test_unsigned_codes_are_padded_with_zero_bytes_or_with_what_stands_for_zero(recipe, byte, verdict):
    def finish(tensors):
        tensors["codes"][:, 200:] = byte
        return tensors

    kernel = kernel_in("align=128,unsigned=true", recipe, finish)
    assert check_run(kernel, recipe, cases="normal/4x200/bf16/0", align=128, unsigned=True).verdict == verdict


def test_scales_that_were_never_swizzled_get_one_cause_at_every_shape():
    kernel = kernel_in("scales=padded", "mxfp8")
    run = check_run(kernel, "mxfp8", cases="normal/128x256/bf16/0,outliers/37x201/bf16/0", scales="128x4")
    assert causes(run) == {"unswizzled-scales"}


@pytest.mark.parametrize(
    ("name", "role", "damage", "cause"),
    [
        ("llama deepseek", "weight_scale_inv", torch.reciprocal, "inverse-scales"),
        ("llama compressed_tensors W8A8", "weight_scale", lambda scales: scales.roll(1), "shifted-scales"),
        ("llama compressed_tensors W4A16_ASYM", "weight_scale", lambda scales: scales.roll(1), "shifted-scales"),
    ],
)
def test_one_misreading_in_every_weight_gets_no_other_cause(shelf, name, role, damage, cause):
    folder = shelf.copy_of(name)
    with tensors_of(folder) as tensors:
        tensors |= {key: damage(tensor) for key, tensor in tensors.items() if key.endswith(role)}
    assert {found for _, found in findings(folder, shelf["llama"])[1]} - {"implausible-scale"} == {cause}


def test_no_form_is_advised_that_fits_only_where_the_bytes_are_square():
    def transposed(tensors):
        return tensors | {"codes": tensors["codes"].T.reshape(tensors["codes"].shape)}

    run = check_run(kernel_in("packed=low", "mxfp4", transposed), "mxfp4", cases="normal/256x384/bf16/0", packed="low")
    assert advice_in(run) == {"the codes were transposed after they were packed"}


def test_a_file_is_told_its_options_too():
    x = task("mxfp4", "normal/130x96/bf16/0").x
    tensors = kernel_in("packed=high,scales=128x4", "mxfp4:rule=even")(x)
    save_file({"x": x, **tensors}, "out.safetensors")
    finished = samebits("check", "out.safetensors", "--recipe", "mxfp4", "--in-process")
    assert_usage_error(finished, "declare scales=128x4,packed=high and use --recipe mxfp4:rule=even")


@pytest.mark.parametrize("options", [{"scales": "transposed"}, {"transposed": True}], ids=str)
@pytest.mark.parametrize("shape", ["8x256", "5x96"])
def test_zero_points_lie_as_their_scales_do(options, shape):
    def kernel(x):
        output = reference.quantize(Task(Recipe.parse("int8:rule=minmax,block=1x32"), x), {})
        codes = output.codes.T if "transposed" in options else output.codes
        return codes, output.scales.T.contiguous(), output.zero_points.T.to(torch.int8).contiguous()

    assert (
        check_run(kernel, "int8:rule=minmax,block=1x32", cases=f"normal/{shape}/fp32/0", **options).verdict == "valid"
    )


def test_a_decoder_gets_aligned_codes_and_may_decode_their_padding():
    def decoder(tensors):
        assert tensors["codes"].shape == (5, 256)
        scales = 2.0 ** (tensors["scales"].float() - 127)
        return tensors["codes"].view(torch.float8_e4m3fn).float() * scales.repeat_interleave(32, dim=1)

    run = check_run(
        kernel_in("align=128", "mxfp8"), "mxfp8", cases="normal/5x160/bf16/0", align=128, dequantize=decoder
    )
    assert run.verdict == "valid" and "dequantize" in {result.operation for result in run.results}
