"""What only a GPU shows of GEMMs. The nightly run has the libraries."""

import pytest
import torch
from zoo import causes
from zoo.gemm_score import judged
from zoo.gemms import FP8_ROWS, Entry, by_rows

pytestmark = pytest.mark.gpu

ONE_CASE = ["sums/128x256x256/codes/0"]


def test_a_sound_gemm_is_judged_on_the_gpu_in_every_variation():
    def on_the_gpu(a, a_scales, b, b_scales):
        assert a.is_cuda and b_scales.is_cuda
        return by_rows(a, a_scales, b, b_scales)

    run = judged(Entry(on_the_gpu, *FP8_ROWS), cases=ONE_CASE)
    assert [result.verdict for result in run.results] == ["valid"] * 11


def test_a_gemm_on_a_stream_of_its_own_is_found():
    own = torch.cuda.Stream()

    def elsewhere(a, a_scales, b, b_scales):
        with torch.cuda.stream(own):
            return by_rows(a, a_scales, b, b_scales)

    assert causes(judged(Entry(elsewhere, *FP8_ROWS), cases=ONE_CASE)) == {"stream"}


def test_float32_operands_in_tf32_are_named(monkeypatch):
    def dequantizing(a, a_scales, b, b_scales):
        return (a.float() * a_scales) @ (b.float() * b_scales).T

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert causes(judged(Entry(dequantizing, *FP8_ROWS), cases=["read-back/256x256x512/codes/0"])) == {
        "narrow-operands"
    }
