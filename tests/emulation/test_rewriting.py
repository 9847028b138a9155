"""The PTX rewriter and the stand-ins for nvcc's programs, with the real compiler and no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from ptx_programs import COMPUTING, FORMS, NEEDS_PTX_9_1, self_test, to_ptx, toolkit

from samebits.harness.emulation.ptx.announcements import Announcement, separate
from samebits.harness.emulation.ptx.lowering import lower, refused_kernel
from samebits.harness.emulation.ptx.rules import MARKED_TENSOR_COPY, RULES
from samebits.harness.emulation.ptx.syntax import Instruction, Module
from samebits.harness.emulation.ptx.tools import AssemblyError, assemble
from samebits.harness.emulation.toolkit import build_environment

CONVERT = "cvt.rn.satfinite.e2m1x2.f32 byte, a, b;"
STOCHASTIC = "cvt.rs.satfinite.e2m1x4.f32 h, {a, b, a, b}, r0;"


def kernel(body, name="k"):
    registers = ".reg .b8 byte; .reg .b16 h; .reg .b32 a, b, r<8>; .reg .b64 address, w<4>; .reg .pred p;"
    return f".visible .entry {name}(.param .u64 out)\n{{\n{registers}\nld.param.u64 address, [out];\n{body}\nret;\n}}\n"


def module(*kernels, target="sm_100a"):
    return f".version 8.8\n.target {target}\n.address_size 64\n" + "".join(kernels)


def assembled(ptx, **options):
    return assemble(toolkit().program("ptxas"), ptx, **options)


def announcements(binary):
    """The lines that its kernels would print, by kernel."""
    return {found.function: found for found in separate(binary.decode("latin-1"))[0]}


def architecture(cubin):
    assert cubin.startswith(b"\x7fELF")
    return re.search(rb"-arch (sm_\w+)", cubin)[1].decode()


def test_every_form_in_the_table_is_blackwells_alone_and_assembles_once_rewritten():
    ptx = self_test([opcode for opcode in COMPUTING if not NEEDS_PTX_9_1.match(opcode)])
    parsed = Module.parse(ptx)
    Path("hopper.ptx").write_text(str(parsed))
    command = [toolkit().program("ptxas"), "-arch=sm_90a", "hopper.ptx"]
    rejected = re.findall(r"line (\d+); error", subprocess.run(command, capture_output=True, text=True).stderr)
    assert {parsed.function_at(int(line)) for line in rejected} == set(parsed.functions)
    cubin = assembled(ptx.replace(".target sm_90a", ".target sm_100a"))  # ptxas first checks it as Blackwell's.
    found = announcements(cubin)
    assert architecture(cubin) == "sm_90a" and set(found) == {function.name for function in parsed.functions}
    assert not any(announcement.refusal for announcement in found.values())


def test_the_forms_of_newer_toolkits_assemble_once_rewritten():
    newer = [opcode for opcode in COMPUTING if NEEDS_PTX_9_1.match(opcode)]
    found = announcements(assembled(self_test(newer)))
    assert len(found) == len(newer) == 8 and not any(announcement.refusal for announcement in found.values())


def test_wide_accesses_keep_their_other_qualifiers_and_their_guard():
    eight, four = "{r0, r1, r2, r3, r4, r5, r6, r7}", "{w0, w1, w2, w3}"
    lines = []
    for opcode in set(FORMS) - set(COMPUTING):
        name, _, rest = opcode.partition(".")
        operands = [eight if ".v8" in opcode else four, "[address+-64]"]
        lines.append(f"{name}.global.{rest} {', '.join(operands if name == 'ld' else reversed(operands))};")
    lines += [
        f"@!p ld.global.nc.L1::no_allocate.L2::evict_first.v8.u32 {eight.replace('r3', '_')}, [address];",
        f"@p st.global.L2::cache_hint.v8.b32 [ address + 32 ],\n {eight}, w0;",
    ]
    ptx = module(kernel("\n".join(lines)))
    text = str(lower(ptx))
    assert text.count("ld.global.nc.L1::no_allocate.v4.u32") == 2 and "@p bra" in text and "@!p bra" in text
    assert announcements(assembled(ptx)) == {"k": Announcement("k")}


@pytest.mark.parametrize(
    ("opcode", "count", "rewritten"),
    [
        ("cvt.satfinite.rn.e2m1x2.f32", 3, True),
        ("fma.rz.f32.f16.sat", 4, True),
        ("cvt.rn.satfinite.e4m3x2.f32", 3, False),
        ("cvt.rn.satfinite.relu.e2m1x2.f32", 3, False),
        ("max.NaN.f32", 3, False),
        ("max.NaN.f32", 4, True),
        ("ld.global.v4.b32", 2, False),
        ("redux.sync.max.s32", 3, False),
    ],
)
def test_qualifiers_may_stand_in_any_order_and_near_misses_are_left_alone(opcode, count, rewritten):
    assert any(rule.syntax.matches(Instruction(opcode, ("x",) * count)) for rule in RULES) == rewritten


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        (STOCHASTIC, "cvt.rs.satfinite.e2m1x4.f32"),
        ("tcgen05.fence::before_thread_sync;", "tcgen05.fence"),
        ("cvt.rn.satfinite.relu.e2m1x2.f32 byte, a, b;", "cvt with .e2m1x2"),
        ("st.bulk.weak.shared::cta [address], 64, 0;", "st.bulk"),
    ],
)
def test_a_kernel_that_cannot_be_rewritten_is_refused_by_name_and_its_neighbours_are_not(instruction, named):
    found = announcements(
        assembled(module(kernel(CONVERT, "first"), kernel(instruction, "odd"), kernel(CONVERT, "last")))
    )
    assert named in found["odd"].refusal and not found["first"].refusal and not found["last"].refusal


def test_a_refused_helper_announces_itself_and_a_helpers_approximations_count():
    found = announcements(
        assembled(
            to_ptx(r"""
            #include <cstdio>
            extern "C" __device__ __noinline__ float rough(float x) { return __expf(x); }
            extern "C" __device__ __noinline__ void fence() { asm volatile("tcgen05.fence::before_thread_sync;"); }
            extern "C" __global__ void calls(float* x) { *x = rough(*x); if (x[1]) fence(); printf("50%% {\n"); }
            extern "C" __global__ void exact(float* x) { *x = 1 / *x; }
            """)
        )
    )
    assert "tcgen05" in found["fence"].refusal and found["exact"] == Announcement("exact")
    assert found["calls"] == Announcement("calls", ("ex2.approx.f32",))


def test_what_blackwell_would_not_assemble_fails_here_too():
    with pytest.raises(AssemblyError, match=r"not supported on \.target 'sm_100'"):
        assembled(module(kernel(CONVERT), target="sm_100"))


def test_comments_and_strings_are_not_code():
    body = f'// {STOCHASTIC} }}\n/* tcgen05.alloc {{ */ .pragma "nounroll";\n{CONVERT}'
    assert announcements(assembled(module(kernel(body)))) == {"k": Announcement("k")}


def test_a_hopper_module_is_announced_only_if_it_had_to_be_rewritten():
    assert not announcements(assembled(module(kernel("add.f32 a, a, b;"), target="sm_90a")))
    assert announcements(assembled(module(kernel(CONVERT), target="sm_90a")))


def test_tensor_copies_read_the_mark_only_where_that_is_asked_for():
    ptx = module(kernel("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [address, {r0, r1}], [r2];"))
    rules = (*RULES, MARKED_TENSOR_COPY)
    assert "[address+124]" not in str(lower(ptx)) and "[address+124]" in str(lower(ptx, rules))
    assert announcements(assembled(ptx, rules=rules)) == {"k": Announcement("k")}


def test_the_stand_in_for_a_refused_kernel_assembles():
    Path("refused.ptx").write_text(refused_kernel("name", "reason"))
    subprocess.run([toolkit().program("ptxas"), "-arch=sm_90a", "refused.ptx", "-o", "refused.cubin"], check=True)
    assert announcements(Path("refused.cubin").read_bytes()) == {"name": Announcement("name", refusal="reason")}


@pytest.mark.parametrize(
    "flags",
    [
        "-arch=sm_100a -lineinfo",
        " ".join(f"-gencode arch=compute_{arch},code=sm_{arch}" for arch in ("90", "100a", "120")),
        "-gencode arch=compute_100f,code=sm_100 -rdc=true",
        "-arch=sm_100a -G",
    ],
)
@pytest.mark.slow
def test_nvcc_builds_for_hopper_through_the_linked_toolkit(flags, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", "a cache")
    Path("k.cu").write_text("""
        #include <cuda_fp4.h>
        extern "C" __global__ void k(float2* x, unsigned char* codes) {
          *codes = __nv_cvt_float2_to_fp4x2(*x, __NV_E2M1, cudaRoundNearest);
        }""")
    command = ["nvcc", *flags.split(), "-shared", "-Xcompiler=-fPIC", "--no-compress", "k.cu", "-o", "k.so"]
    subprocess.run(command, env=os.environ | build_environment(toolkit()), check=True)
    library = Path("k.so").read_bytes()
    assert set(re.findall(rb"-arch (sm_\w+)", library)) == {b"sm_90a"}
    assert announcements(library) == {"k": Announcement("k")}
