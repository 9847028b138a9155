"""Blackwell kernels under --emulate: users' own, ours, and the libraries' where they are prepared."""

import subprocess
import sys
from pathlib import Path

import pytest
from ptx_programs import toolkit
from support import ROOT, causes_in, results_of, samebits

from samebits.harness import assert_conforms
from samebits.harness.emulation.libraries import LIBRARIES

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

EMULATE = ("--emulate", "blackwell")
LABEL = "sm_100a emulated on sm_90"
EXAMPLE = ROOT / "docs/examples/blackwell_kernel.py"
KERNELS = ROOT / "tests/blackwell_kernels.py"
MXFP4 = ("--recipe", "mxfp4:rule=rceil")


def prepared(*names):
    for library in LIBRARIES:
        if library.name in names and (reason := library.unprepared()):
            pytest.skip(reason)


def remarks_in(document):
    return "\n".join(sorted({remark for result in document["results"] for remark in result["remarks"]}))


def test_each_way_to_build_a_kernel_is_emulated_and_each_refusal_is_a_skip():
    toolkit()
    runs = ("through_nvrtc", "through_triton", "gated", "approximate", "in_plain_torch")
    skips = {"stochastic": "quantize_blocks is refused", "stochastic_triton": "_pairs is refused"}
    skips["prebuilt"] = "not built for sm_100a under emulation"
    backends = ",".join(f"{KERNELS}:{name},packed=low" for name in (*skips, *runs))
    cases = ("--cases", "normal/64x64/bf16/0,ties/64x64/bf16/0")
    finished, document = results_of("--backend", f"reference,{backends}", *MXFP4, *cases, *EMULATE)
    results = [result for result in document["results"] if result["backends"][0] == "reference"]
    assert len(results) == 16, finished.out
    for result in results:
        name = result["backends"][1].rpartition(":")[2]
        assert result["verdict"] == ("skipped" if name in skips else "identical"), result
        assert skips.get(name, "") in result["reason"]
    remarks = remarks_in(document)
    assert all(f"{name} ran as {LABEL}" in remarks for name in runs[:-1])
    assert "in_plain_torch ran no kernel with Blackwell code" in remarks
    assert remarks.count("approximate instruction") == 1 and "approximate ran a kernel with" in remarks


def test_the_worked_example_passes_and_its_swapped_operands_are_found():
    toolkit()
    quantize = f"{EXAMPLE}:quantize,packed=low"
    assert_conforms(quantize, "mxfp4:rule=rceil", emulate="blackwell")
    reports = ("--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    finished = samebits("check", f"{EXAMPLE}:swapped,packed=low", *MXFP4, "--cases", "normal", *EMULATE, *reports)
    assert finished.code == 1 and "[nibble-order" in finished.out and "--emulate blackwell" in finished.out
    assert all(
        LABEL in text.replace("\\", "") for text in (finished.out, *(Path(f).read_text() for f in reports[1::2]))
    )


def test_an_assertion_emulates_a_function_and_still_sees_a_wrong_stream():
    toolkit()
    from blackwell_kernels import wrong_stream

    with pytest.raises(AssertionError, match=rf"(?s)\[stream.*{LABEL}"):
        assert_conforms(wrong_stream, "mxfp4:rule=rceil", cases="tiny", packed="low", emulate="blackwell")


def test_our_own_hardware_conversion_is_the_references_on_every_bf16_input_and_is_recorded_as_emulated():
    toolkit()
    finished, document = results_of(
        "compare", "inhouse_cuda", "reference", *MXFP4, "--suite", "exhaustive-bf16", *EMULATE
    )
    assert document["verdict"] == "identical" and remarks_in(document) == f"inhouse_cuda ran as {LABEL}", finished.out
    assert [info["hardware"] for info in document["backends"]] == [LABEL, "sm_90"]
    assert LABEL in samebits("record", "inhouse_cuda", *MXFP4, "--cases", "ties", "-o", "saved", *EMULATE).out
    later = samebits("compare", "saved", "reference", "--device", "cpu", "--in-process")
    assert later.code == 0 and f"When recorded, inhouse_cuda ran as {LABEL}" in later.out


def test_fouroversix_against_transformer_engine_on_the_classic_suite():
    prepared("fouroversix", "transformer_engine")
    recipes = ("--recipe", "nvfp4:rule=static6,block=1x16", "--recipe", "nvfp4:rule=mse,block=1x16")
    pair = ("fouroversix_cuda", "transformer_engine")
    finished, document = results_of("compare", *pair, *recipes, "--suite", "classic", "--no-shrink", *EMULATE)
    static, adaptive = document["results"][:10], document["results"][10:]
    assert [result["verdict"] for result in static] == ["identical"] * 10, finished.out
    assert (
        adaptive[0]["verdict"] == "dialect" and causes_in(document) == {"fused"} and "row 363" in finished.out.lower()
    )
    assert "fault that is worked around" in finished.out or "NVRTC 13.0" not in finished.out


def test_the_same_pair_runs_by_pytest():
    prepared("fouroversix", "transformer_engine")
    selection = "fouroversix_cuda and transformer_engine and not _ref and static6 and normal"
    command = [sys.executable, "-m", "pytest", "--pyargs", "samebits.harness", "--samebits-emulate", "blackwell"]
    finished = subprocess.run([*command, "-k", selection], capture_output=True, text=True)
    assert finished.returncode == 0 and "1 passed" in finished.stdout, finished.stdout
    assert f"samebits: transformer_engine ran as {LABEL}" in finished.stdout


def test_transformer_engine_never_returns_what_an_unpublished_kernel_left_unwritten(monkeypatch):
    prepared("transformer_engine")
    monkeypatch.setenv("SAMEBITS_WORKAROUNDS", "0")
    recipes = ("--recipe", "nvfp4:rule=static6,block=1x16", "--recipe", "nvfp4:rule=mse,block=1x16")
    cases = ("--cases", "normal/128x256/fp16/0,normal/64x96/bf16/1")
    _, document = results_of("check", "transformer_engine", *recipes, *cases, *EMULATE)
    unpublished, rebuilt, *four_over_six = (each for each in document["results"] if each["operation"] == "quantize")
    assert unpublished["verdict"] == "skipped" and "block_scaled_1d_cast_transpose_kernel" in unpublished["reason"]
    assert rebuilt["verdict"] == "valid"
    # Under NVRTC 13.0 its four-over-six kernel does not compile, which is one finding. From 13.4 on it does.
    assert [result["verdict"] for result in four_over_six] in (["error", "skipped"], ["valid", "valid"])
    assert ("has a fault: its kernel does not compile" in remarks_in(document)) == (document["verdict"] == "error")


def test_a_crash_under_emulation_shows_none_of_our_announcements():
    prepared("fouroversix")
    arguments = ("--recipe", "nvfp4:rule=static6,block=1x16", "--cases", "tiny/128x256/bf16/0")
    finished = samebits("check", "fouroversix_cuda", *arguments, *EMULATE)
    assert "[crash-on-misaligned]" in finished.out and "samebits-emulation" not in finished.out


def test_flashinfers_device_kernel_runs_the_mxfp8_layouts():
    prepared("flashinfer")
    finished, document = results_of("check", "flashinfer", "--suite", "mxfp8-layouts", *EMULATE)
    assert finished.code == 0 and sum(result["verdict"] == "valid" for result in document["results"]) == 80
    assert "flashinfer ran a kernel with the approximate instruction rcp.approx" in finished.out
