"""One fault gets one cause, two get two, and each is measured."""

from pathlib import Path

import pytest
import torch
from support import KERNELS, backend, causes_in, check_run, results_of, samebits
from zoo import causes, check
from zoo.kernels import Fp8, Fp8Pow2, Mxfp4, Nf4, Nvfp4, Nvfp4Packed, from_e2m1, from_e4m3

from samebits.backends import Recipe, Task, registry

NORMAL = "normal/128x256/bf16/0"

CASTS_IN_TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def one_block(values, codes, scales):
    where = tl.program_id(0) * 128 + tl.arange(0, 128)
    block = tl.load(values + where)
    scale = tl.max(tl.abs(block)) / 448
    tl.store(scales + tl.program_id(0), scale)
    tl.store(codes + where, tl.clamp(block / scale, -448.0, 448.0).to(tl.float8e4nv))

def quantize(x):
    codes, scales = torch.empty(x.shape, dtype=torch.float8_e4m3fn), torch.empty(x.numel() // 128)
    one_block[(len(scales),)](x.float(), codes, scales)
    return {"codes": codes, "scales": scales}
"""


def only_cause(run):
    (found,) = causes(run)
    return next(cause for result in run.results for cause in result.causes if cause.id == found)


def test_a_minimum_scale_must_be_a_power_of_two_itself():
    class FloorFirst(Fp8Pow2):
        def scale(self, b):
            return super().scale(b.clamp(min=1 / 512))

    class FloorLast(Fp8Pow2):
        def scale(self, b):
            return super().scale(b).clamp(min=1 / 512 / 448)

    assert causes(check(FloorFirst, {}, cases="tiny,zeros")) == set()
    assert causes(check(FloorLast, {}, cases="tiny,zeros")) == {"not-a-power-of-two"}


def test_a_decoder_gets_the_causes_of_a_quantizer():
    def decode(out):
        scales = from_e4m3(out["scales"]).repeat_interleave(16, dim=-1)
        return from_e2m1(out["codes"]) * scales * (2688 / out["amax"])

    run = check(Nvfp4, {"dequantize": decode}, cases="every-code")
    assert causes(run) == {"inverse-scales"}


def test_scales_that_are_all_off_by_one_factor_say_what_that_does():
    class OffsetTwice(Mxfp4):
        def finish(self, out, x):
            return out | {"scales": out["scales"] - 2}

    cause = only_cause(check(OffsetTwice, {}, cases=NORMAL))
    assert (cause.id, cause.reach) == ("scale-factor", "ordinary") and "4 times too small" in cause.text


def test_scales_swizzled_at_the_wrong_pitch_are_misplaced():
    class UnpaddedPitch(Nvfp4Packed):
        def finish(self, out, x):
            rows, across = out["scales"].shape
            flat = torch.nn.functional.pad(out["scales"].flatten(), (0, rows * (-across % 4)))
            return super().finish(out | {"scales": flat.view(rows, -1)}, x)

    assert causes(check(UnpaddedPitch, UnpaddedPitch.options, cases="normal/128x96/bf16/0")) == {"misplaced-scales"}


def test_a_function_that_takes_the_recipe_is_told_what_was_not_tried():
    run = check_run(lambda x, recipe: Nf4()(x), "codebook:map=nf4", cases=NORMAL)
    assert any("was not tried on block=" in note for note in run.notes)


def test_half_an_output_is_one_cause_on_every_shape():
    class LeftHalf(Nvfp4):
        def finish(self, out, x):
            for key in ("codes", "scales"):
                half = out[key].shape[-1] // 2
                done, out[key] = out[key], torch.empty_like(out[key])
                out[key][..., :half] = done[..., :half]
            return out

    assert causes(check(LeftHalf, {}, cases=f"{NORMAL},outliers/3x96/bf16/0,outliers/130x160/bf16/0")) == {"unwritten"}


def test_another_rule_is_named_though_the_kernel_has_a_defect_too():
    class RoundsUp(Mxfp4):
        def scale(self, b):
            mantissa, exponent = torch.frexp(b.double() / 6)
            return (exponent - (mantissa == 0.5).int() + 127).to(torch.uint8)

        def scaled(self, blocks, scales):
            return (blocks.double() * torch.exp2(127 - scales.double())).float()

    run = check(RoundsUp, {}, cases=f"{NORMAL},tiny/128x256/bf16/0")
    assert causes(run) == {"other-recipe", "exponent-wrap"}
    assert "mxfp4:rule=rceil" in run.results[0].causes[0].text


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ("rounding=ties-away,overflow=carry", {"tie-rule", "no-saturation"}),
        ("rounding=ties-away,tensor-guard=none", {"tie-rule", "zero-tensor"}),
    ],
)
def test_two_faults_get_a_cause_each(knobs, expected):
    def undeclared(x):
        return registry.load(f"reference,{knobs}").quantize(Task(Recipe.parse("nvfp4"), x)).fields()

    cases = "ties/128x256/fp32/0,saturation/128x256/bf16/0,zeros/128x256/bf16/0"
    assert causes(check_run(undeclared, "nvfp4", cases=cases)) == expected


def test_the_sign_of_a_nan_is_no_difference_between_calls():
    class NanByLayout(Fp8):
        def finish(self, out, x):
            nan = 0x7F if x.is_contiguous() else 0xFF
            return out | {"codes": torch.where(x == 0, nan, out["codes"])}

    assert "strides" not in causes(check(NanByLayout, {}, cases="tiny"))


def test_reach_and_harm_tell_a_tie_rule_from_a_nan():
    arguments = (
        "--recipe",
        "nvfp4:rule=static6,block=1x16",
        "--in-process",
        "--no-shrink",
        "--cases",
        "ties/128x256/fp32/0,zeros/4x32/bf16/0",
    )
    finished, document = results_of("check", "reference,rounding=ties-away,tensor-guard=none", *arguments)
    assert causes_in(document) == {"tie-rule", "zero-tensor"}
    lines = finished.out.splitlines()
    (first, serious), (second, harmless) = (
        lines[n : n + 2] for n, line in enumerate(lines) if line[:3] in ("1. ", "2. ")
    )
    assert "[zero-tensor]" in first and "Serious. On a tensor of zeros, finite values come back as NaN" in serious
    assert "[tie-rule]" in second and "None for accuracy. On values that lie exactly between two codes" in harmless


def test_explain_says_where_it_first_misses_and_what_that_suggests():
    finished = samebits("explain", f"{KERNELS}:inverted", "--recipe", "fp8", "--in-process")
    assert finished.code == 1 and "The first miss is in case" in finished.out and "[inverse-scales]" in finished.out


def test_an_amax_that_is_rounded_up_to_inf_is_an_overflow():
    class RoundsAmaxFirst(Mxfp4):
        recipe = "mxfp4:rule=even"

        def exponent(self, b):
            rounded = ((b.view(torch.int32) + 0x200000) & 0x7F800000).view(torch.float32)
            return torch.where(rounded.isinf(), 0, super().exponent(rounded))

    cause = only_cause(check(RoundsAmaxFirst, {}, cases=f"{NORMAL},largest/128x256/bf16/0"))
    assert (cause.id, cause.reach) == ("exponent-overflow", "extreme") and cause.harm > 1


def test_an_overflowed_offset_does_not_count_as_the_harm_of_another_cause():
    recipe = "codebook:map=dynamic,block=256,nested=true"
    run = check_run("bitsandbytes_cpu", recipe, cases="largest/128x256/bf16/0")
    harms = {cause.id: cause.harm for result in run.results for cause in result.causes}
    assert harms == {"offset-overflow": float("inf"), "grid-search": None}


def test_triton_s_interpreter_is_named_and_its_casts_blame_no_kernel(monkeypatch):
    backend("inhouse_triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    Path("k.py").write_text(CASTS_IN_TRITON)
    finished = samebits("check", "k.py:quantize", "--recipe", "fp8", "--cases", NORMAL, "--device", "cpu")
    assert finished.code == 0 and "ran in Triton's interpreter" in finished.out
