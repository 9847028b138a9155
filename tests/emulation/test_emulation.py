"""Emulation's hooks, cache and refusals, as far as they go without a GPU."""

import ctypes
import json
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
from ptx_programs import to_ptx, toolkit
from support import KERNELS, ROOT, assert_usage_error, backend, samebits

from samebits.backends import Recipe, UsageError
from samebits.backends.machine import hardware, nvrtc
from samebits.cases.case import Case
from samebits.harness import assert_conforms
from samebits.harness.emulation import cache, launch, shim
from samebits.harness.emulation import toolkit as toolkits
from samebits.harness.emulation.journal import Journal
from samebits.harness.emulation.libraries.fouroversix import FourOverSix
from samebits.harness.emulation.libraries.transformer_engine import rebuild
from samebits.harness.emulation.libraries.transformer_engine.substitution import Substitution
from samebits.harness.emulation.libraries.transformer_engine.tensor_maps import TensorMaps
from samebits.harness.emulation.ptx.rules import TENSOR_MAP_MARK
from samebits.harness.emulation.workshop import Workshop
from samebits.harness.subjects.worker import TIMEOUT
from samebits.harness.trials.jobs import Job, Step
from samebits.harness.trials.judge_alone import JudgeAlone
from samebits.harness.trials.session import Session

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="emulation is for Linux")]

IN_A_WORKER = r"""
import ctypes, gc, os, subprocess, torch
from pathlib import Path
from user_kernels import correct
from samebits.backends import Recipe
from samebits.backends.machine import nvrtc
from samebits.backends.inhouse.cuda_backend import quantize_kernel
from samebits.harness.emulation.ptx.announcements import Announcement

def announces(x):
    print("its own words")
    print(Announcement("k", ("rcp.approx.ftz.f32",)).line, end="")
    return correct(x)

def is_refused(x):
    print(Announcement("_ZN2my6kernelILi4EEEvPf", refusal="it uses cvt.rs").line, end="")
    return {key: torch.empty_like(value) for key, value in correct(x).items()}

def is_refused_and_raises(x):
    raise RuntimeError(is_refused(x))

def _note(x, cubin):
    Path("cubin").write_bytes(cubin)
    return correct(x)

def by_the_bindings(x):
    kernel = quantize_kernel(Recipe.parse("nvfp4"), torch.bfloat16)
    return _note(x, nvrtc.compile_source(kernel.source, kernel.macros, "sm_100a"))

def for_hopper(x):
    return _note(x, nvrtc.compile_source(Path(nvrtc.__file__).parents[1] / "native/unpack_nibbles.cu", {}, "sm_90"))

def by_compiled_code(x):
    from cuda.bindings import nvrtc
    gc.collect()  # The shim's callbacks must outlive whatever installed them.
    source = b'extern "C" __global__ void k(float* x) { asm("max.f32 %0, %0, %0, %0;" : "+f"(*x)); }'
    program = nvrtc.nvrtcCreateProgram(source, b"k.cu", 0, [], [])[1]
    assert not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_100a"])[0]
    linked, handle, size = ctypes.CDLL(None), ctypes.c_void_p(int(program)), ctypes.c_size_t()
    assert not linked.nvrtcGetCUBINSize(handle, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    assert not linked.nvrtcGetCUBIN(handle, cubin)
    return _note(x, cubin.raw)

def by_triton(x):
    import triton
    from triton.backends.compiler import GPUTarget
    import blackwell_kernels as kernels
    asm = "{ .reg .b8 pair; " + getattr(kernels, os.environ["ASM"]).replace("%", "$") + " }"
    signature = {"scaled": "*fp32", "codes": "*u8", "count": "i32", "ASM": "constexpr"}
    source = triton.compiler.ASTSource(kernels._pairs, signature, {"ASM": asm})
    return _note(x, triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"])

def by_nvcc(x):
    import runpy
    runpy.run_path(os.environ["EXAMPLE"])["build"]()
    subprocess.run(["nvcc", "-arch=sm_100a", "-cubin", os.environ["EXAMPLE"].replace(".py", ".cu"), "-o", "k"])
    return _note(x, Path("k").read_bytes())
"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", "cache")


def emulated(*functions, **variables):
    """Each function's result in a real emulating worker, though on the CPU."""
    toolkit()
    Path("k.py").write_text(IN_A_WORKER)
    variables |= {"PYTHONPATH": str(ROOT / "tests"), "EXAMPLE": str(ROOT / "docs/examples/blackwell_kernel.py")}
    worker = launch.emulating_worker("cpu", TIMEOUT, variables)
    try:
        for function in functions:
            job = Job(
                Recipe.parse("fp8"), Case.parse("normal/2x128/bf16/0"), (Step(JudgeAlone(), (f"k.py:{function}",)),)
            )
            yield worker.call(Session.run, job, {f"k.py:{function}": function}, {})[0]
    finally:
        worker.close()


def test_a_refusal_is_a_skip_with_the_kernels_name_whatever_the_call_returned():
    refused, raised, ran = emulated("is_refused", "is_refused_and_raises", "announces")
    for result in (refused, raised):
        assert result.verdict == "skipped" and "kernel kernel is refused, since it uses cvt.rs" in result.reason
    assert ran.verdict == "valid" and ran.remarks == (
        "announces ran as sm_100a emulated on sm_90",
        "announces ran a kernel with the approximate instruction rcp.approx.ftz.f32, whose bits are Hopper's",
    )


def test_nvrtc_nvcc_and_triton_all_hand_out_hopper_code_and_share_no_cache():
    for result in emulated("by_the_bindings", "by_compiled_code", "by_nvcc", "by_triton", ASM="NEAREST"):
        assert result.verdict == "valid", result
        cubin = Path("cubin").read_bytes()
        assert b"sm_90a" in cubin and b"samebits-emulation" in cubin and b"it uses" not in cubin
    assert [path.name for path in Path("cache").iterdir()] == ["blackwell"]


def test_what_nvrtc_compiles_for_hopper_is_left_as_it_is():
    assert [result.verdict for result in emulated("for_hopper")] == ["valid"]
    assert Path("cubin").read_bytes() == nvrtc.compile_source(ROOT / "backends/native/unpack_nibbles.cu", {}, "sm_90")


def test_triton_still_compiles_a_kernel_that_is_refused():
    assert [result.verdict for result in emulated("by_triton", ASM="STOCHASTIC")] == ["valid"]
    assert b"it uses cvt.rs.satfinite.e2m1x4.f32" in Path("cubin").read_bytes()


def test_without_the_flag_nothing_is_loaded_or_patched():
    Path("k.py").write_text("""
import os, sys, torch
from user_kernels import correct

def quantize(x):
    assert not [name for name in sys.modules if "emulation" in name]
    assert "samebits_shim" not in open("/proc/self/maps").read() and "TRITON_PTXAS_PATH" not in os.environ
    assert torch.cuda.get_device_capability.__module__ == "torch.cuda"
    return correct(x)
""")
    shutil.copy(KERNELS, ".")
    for more in ([], ["--in-process"]):
        command = ["check", "k.py:quantize", "--recipe", "fp8", "--cases", "normal/2x128/bf16/0", *more]
        finished = subprocess.run([sys.executable, "-m", "samebits", *command], capture_output=True, text=True)
        assert "PASSED: 1 valid" in finished.stdout, finished
    assert not Path("cache/blackwell").exists()


def test_emulation_is_refused_where_it_cannot_be_had(monkeypatch):
    check = ("check", "reference", "--recipe", "fp8", "--emulate")
    assert_usage_error(samebits(*check, "blackwel"), "did you mean blackwell")
    assert_usage_error(samebits(*check, "blackwell", "--in-process"), "only in a worker")
    monkeypatch.setattr(hardware, "capability", lambda: None)
    assert_usage_error(samebits(*check, "blackwell"), "needs a Hopper GPU")
    with pytest.raises(UsageError, match="top level of a file"):
        assert_conforms(lambda x: x, "fp8", emulate="blackwell")


def test_a_missing_compiler_or_a_wrong_version_is_one_line_with_the_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"needs no-such-compiler.*install a C\+\+ compiler"):
        shim.build()
    for found, words in (([], "there is none"), ([toolkits.Toolkit(Path("/cuda"), "12.8.93")], "/cuda has 12.8.93")):
        monkeypatch.setattr(toolkits, "installed_toolkits", lambda found=found: found)
        with pytest.raises(UsageError, match=rf"^emulation needs nvcc 13, and {words}: pip install .*CUDA_HOME$"):
            toolkits.find_toolkit()
    assert_usage_error(samebits("prepare", "flashinfr"), "did you mean flashinfer")
    backend("fouroversix_torch")
    monkeypatch.setattr(metadata, "version", lambda name: "0.3.2")
    assert FourOverSix().unprepared() == "fouroversix 0.3.2 cannot be emulated: install 'fouroversix==1.0.5'"


def test_a_build_is_found_by_content_wherever_the_cache_is_moved(monkeypatch):
    backend("fouroversix_torch")
    assert "run samebits prepare fouroversix" in FourOverSix().unprepared()
    cache.made_once(FourOverSix().folder, lambda folder: (folder / "_C.so").touch())
    shutil.copytree("cache/blackwell/prepared", "elsewhere/blackwell/prepared")
    shutil.copytree(FourOverSix().package, "site/fouroversix")
    monkeypatch.setenv("SAMEBITS_CACHE", "elsewhere")
    monkeypatch.setattr(FourOverSix, "package", Path("site/fouroversix").absolute())
    assert FourOverSix().unprepared() is None
    with Path("site/fouroversix/csrc/include/utils.h").open("a") as header:
        header.write("// edited\n")
    assert "has no build that fits" in FourOverSix().unprepared()


def test_a_failed_build_leaves_nothing_and_names_its_first_error():
    workshop = Workshop(Path(), Path("build.log"), False, [], lambda *step: steps.append(step))
    script, steps = "print('[1/2] cc'); print('k.cu(3): error: no such type'); exit(1)", []
    with pytest.raises(UsageError, match=r"compiling failed \(error: no such type\).*build\.log"):
        cache.made_once(Path("built/library"), lambda _: workshop.run("compiling", [sys.executable, "-c", script], {}))
    assert steps[-1] == (1, 2, "compiling") and not list(Path("built").iterdir())


def test_source_is_downloaded_only_when_asked():
    def source(*places):
        return Workshop(Path("scratch"), Path("log"), False, places, print).source("a-b", "1.0", {})

    with pytest.raises(UsageError, match=r"needs a_b-1\.0\.tar\.gz: add --download"):
        source()
    with tarfile.open("a_b-1.0.tar.gz", "w:gz") as release:
        release.add(KERNELS, "a_b-1.0/setup.py")
    assert (source(Path()) / "setup.py").is_file() and source(Path("a_b-1.0.tar.gz")).is_dir()
    Path("a_b-1.0.tar.gz").write_bytes(Path("a_b-1.0.tar.gz").read_bytes()[:200])
    with pytest.raises(UsageError, match="is damaged"):
        source(Path())


def test_a_rebuilt_kernel_is_used_only_if_its_machine_code_is_the_wheels():
    def built(name, factor):
        to_ptx(f"""extern "C" __global__ void kernel_a(float* x) {{ *x += 1; }}
                   extern "C" __global__ void kernel_b(float* x) {{ *x *= {factor}; }}""")
        subprocess.run([toolkit().program("ptxas"), "-arch=sm_100a", "program.ptx", "-o", name], check=True)
        return Path(name)

    ours = rebuild.machine_code([built("ours", 3)], ["kernel"])
    index = rebuild.compare(ours, rebuild.machine_code([built("one copy", 3), built("another", 5)], ["kernel"]))
    Path(rebuild.INDEX).write_text(json.dumps(index))
    refusal = Substitution(Path, Journal()).refusal
    assert refusal("kernel_a") is None and "not the wheel's" in refusal("kernel_b")
    assert "not published" in refusal("kernel_c")
    assert "samebits prepare" in Substitution(lambda: None, Journal()).refusal("kernel_a")


@pytest.mark.parametrize(("dtype", "last_word", "marked"), [(13, 0, True), (9, 0, False), (13, 7, None), (9, 7, None)])
def test_a_tensor_map_is_marked_only_if_the_driver_leaves_room(dtype, last_word, marked):
    words, asked, journal = (ctypes.c_uint32 * 32)(*[TENSOR_MAP_MARK] * 32), [], Journal()

    def driver(tensor_map, dtype, rank, address, sizes, strides, box, *rest):
        asked.append((dtype, sizes[:rank], box[:rank]))
        words[31] |= last_word
        return 0

    maps = TensorMaps(journal)
    maps.driver_encode = driver
    status = maps.encode(ctypes.addressof(words), dtype, 2, 0, [256, 128], 0, [64, 32])
    assert asked == [(0, [128, 128], [32, 32]) if dtype == 13 else (9, [256, 128], [64, 32])]
    assert bool(status) == bool(journal._entry.refusals) == (marked is None)
    assert (words[31] == TENSOR_MAP_MARK) == bool(marked)


def test_a_script_on_the_path_is_not_taken_for_the_toolkit_that_it_starts(monkeypatch):
    real = toolkit()
    Path("local/bin").mkdir(parents=True)
    for name in ("nvcc", "ptxas", "fatbinary", "nvlink"):
        Path("local/bin", name).write_text(f'#!/bin/sh\nexec {real.program(name)} "$@"\n')
        Path("local/bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("local/bin").absolute()), prepend=":")
    monkeypatch.setattr(toolkits, "_wheel_folders", list)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert toolkits.find_toolkit() == real
