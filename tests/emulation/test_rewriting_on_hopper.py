"""Each rewritten instruction against NVIDIA's software version, or its definition, on all 2^32 first operands."""

import ctypes
from dataclasses import replace

import pytest
import torch
from ptx_programs import COMPUTING, kernel_name, self_test, to_ptx, toolkit

from samebits.backends.machine.nvrtc import checked
from samebits.harness.emulation.ptx.rules import RULES
from samebits.harness.emulation.ptx.tools import assemble

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def loaded(ptx, rules=RULES):
    from cuda.bindings import driver

    torch.cuda.synchronize()
    module = checked(driver.cuModuleLoadData(assemble(toolkit().program("ptxas"), ptx, rules=rules)))

    def launch(name, blocks, *tensors):
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        arguments = (tuple(tensor.data_ptr() for tensor in tensors), (ctypes.c_void_p,) * len(tensors))
        checked(driver.cuLaunchKernel(function, blocks, 1, 1, 256, 1, 1, 0, 0, arguments, 0))
        torch.cuda.synchronize()

    return launch


def differences(opcodes, rules=RULES):
    launch, found = loaded(self_test(opcodes), rules), {}
    for opcode in opcodes:
        counts = torch.zeros(2, dtype=torch.int64, device="cuda")
        launch(kernel_name(opcode), 4096, counts)
        tried, found[opcode] = counts.tolist()
        assert tried == 2**32
    return found


def test_every_rewritten_instruction_gives_the_expected_bits_on_every_input():
    assert differences(COMPUTING) == dict.fromkeys(COMPUTING, 0)


@pytest.mark.parametrize(
    ("opcode", "right", "planted"),
    [
        ("cvt.rn.satfinite.e2m1x2.f32", "add.rn.f32", "add.rz.f32"),
        ("cvt.rn.satfinite.e3m2x2.f32", "setp.gt.u32", "setp.ge.u32"),  # Only -Inf shows it.
        ("cvt.rp.satfinite.ue8m0x2.f32", "setp.le.u32", "setp.lt.u32"),  # Only 2^-127 shows it.
        ("redux.sync.max.NaN.f32", "setp.gt.u32", "setp.ge.u32"),
    ],
)
def test_a_planted_fault_is_caught(opcode, right, planted):
    def faulty(rule):
        return replace(rule, replace=lambda instruction: rule.replace(instruction).replace(right, planted))

    assert differences([opcode], [faulty(rule) for rule in RULES])[opcode] > 0


def test_wide_accesses_copy_all_32_bytes_where_their_guard_holds():
    launch = loaded(
        to_ptx(r"""
        extern "C" __global__ void copy(const char* from, char* to) {
          asm volatile("{ .reg .b32 r<8>; .reg .b64 w<4>; .reg .pred odd; setp.ne.u32 odd, %2, 0;"
                       "@odd ld.global.nc.v8.b32 {r0, r1, r2, r3, r4, r5, r6, r7}, [%0+32];"
                       "@odd st.global.v8.b32 [%1], {r0, r1, r2, r3, r4, r5, r6, r7};"
                       "@!odd ld.global.L2::evict_first.v4.b64 {w0, w1, w2, w3}, [%0];"
                       "@!odd st.global.v4.b64 [%1], {w3, w2, w1, w0}; }"
                       :: "l"(from + 32 * threadIdx.x), "l"(to + 32 * threadIdx.x), "r"(threadIdx.x & 1) : "memory");
        }""")
    )
    source = torch.arange(4 * 257, device="cuda").view(-1, 4) * 0x0101010101
    copy = torch.zeros_like(source[:256])
    launch("copy", 1, source, copy)
    assert torch.equal(copy[1::2], source[2::2]) and torch.equal(copy[0::2], source[0:256:2].flip(1))
