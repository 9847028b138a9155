"""Blackwell kernels as users write them, one for each way to build one. All are for `mxfp4:rule=rceil`, packed low."""

import ctypes
import runpy
import subprocess
from functools import cache
from pathlib import Path

import torch
import triton
import triton.language as tl

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "blackwell_kernel.py"
SOURCE = EXAMPLE.with_suffix(".cu").read_text()
NEAREST = "cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair;"
STOCHASTIC = ".reg .b16 four; cvt.rs.satfinite.e2m1x4.f32 four, {%1, %2, %1, %2}, %0; cvt.u32.u16 %0, four;"


def _whole_blocks(x):
    if x.dtype != torch.bfloat16 or x.numel() == 0 or x.shape[-1] % 32:
        raise NotImplementedError("takes whole blocks of bf16")
    return x.contiguous()


def _edited(name, old, new, *flags):
    """The worked example, with one change to its source."""

    @cache
    def load():
        assert old in SOURCE
        Path(f"{name}.cu").write_text(SOURCE.replace(old, new))
        Path(f"{name}.py").write_text(EXAMPLE.read_text())
        return runpy.run_path(f"{name}.py")["quantize"]

    return lambda x: load()(x, flags)


stochastic = _edited("stochastic", NEAREST, STOCHASTIC)
wrong_stream = _edited("wrong_stream", "128, 0, stream>>>", "128>>>")
approximate = _edited("approximate", "amax / 6", "__fdividef(amax, 6 + (count < 0))")
gated = _edited(
    "gated",
    "  quantize_blocks<<<",
    """int major; cudaDeviceProp properties;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0); cudaGetDeviceProperties(&properties, 0);
    if (major != 10 || properties.major != 10 || properties.minor != 0) return cudaErrorNotSupported;
    quantize_blocks<<<""",
    "-cudart=shared",
)


@cache
def _compiled_by_nvrtc():
    from cuda.bindings import driver, nvrtc
    from torch.utils.cpp_extension import CUDA_HOME

    source = SOURCE.partition('extern "C"')[0].replace("__global__", 'extern "C" __global__')
    major, minor = torch.cuda.get_device_capability()
    options = [f"-arch=sm_{major}{minor}a".encode(), f"-I{CUDA_HOME}/include".encode()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return driver.cuModuleGetFunction(driver.cuModuleLoadData(cubin)[1], b"quantize_blocks")[1]


def through_nvrtc(x):
    from cuda.bindings import driver

    x = _whole_blocks(x)
    codes, scales = (x.new_empty(x.numel() // part, dtype=torch.uint8) for part in (2, 32))
    values = (x.data_ptr(), codes.data_ptr(), scales.data_ptr(), len(scales))
    stream, grid = torch.cuda.current_stream().cuda_stream, triton.cdiv(len(scales), 128)
    arguments = (values, (ctypes.c_int64,) * 4)
    assert not driver.cuLaunchKernel(_compiled_by_nvrtc(), grid, 1, 1, 128, 1, 1, 0, stream, arguments, 0)[0]
    return {"codes": codes, "scales": scales}


@triton.jit
def _pairs(scaled, codes, count, ASM: tl.constexpr):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    first = tl.load(scaled + 2 * index, mask=index < count)
    second = tl.load(scaled + 2 * index + 1, mask=index < count)
    pair = tl.inline_asm_elementwise(ASM, "=r,r,r", [second, first], tl.int32, is_pure=True, pack=1)
    tl.store(codes + index, pair.to(tl.uint8), mask=index < count)


def _scaled(x):
    blocks = _whole_blocks(x).double().view(-1, 32)
    mantissas, exponents = torch.frexp(blocks.abs().amax(dim=1))
    exponents = torch.where(mantissas > 0, exponents - 2 - (mantissas <= 0.75).int(), -127).clamp(min=-127)
    return (blocks * 2.0 ** -exponents[:, None].double()).float(), (exponents + 127).to(torch.uint8)


def through_triton(x, instructions=NEAREST):
    assert torch.cuda.get_device_properties(x.device).major == 10
    scaled, scales = _scaled(x)
    codes = x.new_empty(x.numel() // 2, dtype=torch.uint8)
    asm = f"{{ .reg .b8 pair; {instructions.replace('%', '$')} }}"
    _pairs[(triton.cdiv(len(codes), 256),)](scaled, codes, len(codes), asm)
    return {"codes": codes, "scales": scales}


def stochastic_triton(x):
    return through_triton(x, STOCHASTIC)


def in_plain_torch(x):
    scaled, scales = _scaled(x)
    size = scaled.abs()
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round().clamp(max=7).byte()
    codes |= scaled.signbit().byte() << 3
    return {"codes": (codes[:, 0::2] | codes[:, 1::2] << 4).flatten(), "scales": scales}


@cache
def _built_outside():
    from torch.utils.cpp_extension import CUDA_HOME

    nvcc = Path(CUDA_HOME, "bin", "nvcc").resolve()  # The real one, as for an extension that was installed earlier.
    command = [nvcc, "-gencode=arch=compute_100a,code=sm_100a", "-shared", "-Xcompiler=-fPIC", "-o", "outside.so"]
    subprocess.run([*command, EXAMPLE.with_suffix(".cu")], check=True)
    quantize = runpy.run_path(str(EXAMPLE))["quantize"]
    quantize.__globals__["build"] = lambda: ctypes.CDLL("./outside.so")
    return quantize


def prebuilt(x):
    return _built_outside()(x)
