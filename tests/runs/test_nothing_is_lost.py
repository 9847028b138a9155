"""Users' files are left alone, results survive what goes wrong, and what is too large is refused."""

import json
import os
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import KERNELS, assert_usage_error, causes_in, check_run, linux_only, results_of, samebits
from user_kernels import correct

from samebits.harness.diagnosis.faults import blame
from samebits.harness.trials.script import _literal

FP8 = ("--recipe", "fp8", "--in-process")
NORMAL = ("--cases", "normal/4x128/bf16/0")
GOOD = ("check", f"{KERNELS}:correct", *FP8)
BAD = ("check", f"{KERNELS}:inverted", *FP8)
COMMAND = [sys.executable, "-m", "samebits"]


def weights(path, name="w"):
    Path(path).parent.mkdir(exist_ok=True)
    save_file({name: torch.linspace(-1, 2, 512).view(4, 128)}, path)
    return path


@pytest.mark.parametrize("option", ["--json", "--html", "--junit", "--markdown"])
def test_a_report_replaces_only_a_report_of_its_kind(option):
    before = Path(weights("mine.safetensors")).read_bytes()
    for inputs in (("--input", "mine.safetensors"), NORMAL):
        assert_usage_error(samebits(*GOOD, *inputs, option, "mine.safetensors"), "left as it is")
    assert Path("mine.safetensors").read_bytes() == before
    assert [samebits(*GOOD, *NORMAL, option, "report").code for _ in range(2)] == [0, 0]


def test_merge_leaves_its_first_part_alone():
    for number in (1, 2):
        samebits(*GOOD, "--cases", "normal", "--shard", f"{number}/2", "--json", f"{number}.json")
    before = Path("1.json").read_bytes()
    assert_usage_error(samebits("merge", "--json", "1.json", "2.json"), "left as it is")
    assert Path("1.json").read_bytes() == before


def test_record_leaves_a_folder_that_is_not_a_recording():
    Path("site").mkdir()
    Path("site/manifest.json").write_text('{"name": "an app"}')
    assert_usage_error(samebits("record", "reference", *FP8, *NORMAL, "-o", "site"), "site")
    assert "an app" in Path("site/manifest.json").read_text()


def test_the_verdict_outlives_a_reproducer_that_cannot_be_saved():
    Path("taken").write_text("")
    finished, document = results_of(*BAD, *NORMAL, "--out", "taken/out")
    assert (finished.code, document["verdict"]) == (1, "wrong") and "taken" in finished.out


def test_the_verdict_outlives_a_diagnosis_that_raises(monkeypatch):
    monkeypatch.delenv("SAMEBITS_DEBUG")
    monkeypatch.setattr(blame, "profile_of", lambda *_: 1 / 0)
    finished, document = results_of(*BAD, *NORMAL)
    assert (finished.code, document["verdict"]) == (1, "wrong")
    assert all(cause.startswith("unexplained") for cause in causes_in(document))


@linux_only
def test_a_full_device_stops_no_other_report():
    finished = samebits(*GOOD, *NORMAL, "--json", "/dev/full", "--html", "report.html")
    assert_usage_error(finished, "/dev/full")
    assert Path("report.html").exists()


def test_a_tensor_that_cannot_be_loaded_costs_no_other():
    torch.save({"a": torch.ones(4, 128), "b": torch.empty(4, 128, device="meta")}, "model.pt")
    finished, document = results_of(*GOOD, "--input", "model.pt")
    assert finished.code == 2 and "valid" in {result["verdict"] for result in document["results"]}


def test_a_merge_with_a_missing_file_still_writes_its_summary():
    samebits(*GOOD, *NORMAL, "--json", "1.json")
    assert samebits("merge", "1.json", "2.json", "--markdown", "summary.md").code
    assert "2.json" in Path("summary.md").read_text()


@pytest.mark.slow
def test_a_hangup_keeps_the_results_and_a_closed_pipe_the_exit_code():
    Path("k.py").write_text(
        f"import os, sys\nsys.path.append({str(Path(KERNELS).parent)!r})\nfrom user_kernels import correct\n"
        f"def f(x):\n    if not x.any():\n        os.kill(os.getpid(), {int(signal.SIGHUP)})\n    return correct(x)\n"
    )
    check = [*COMMAND, "check", "k.py:f", *FP8, *NORMAL]

    def hang_up(inherited_handler):
        done = subprocess.run(
            [*check, "--cases", "zeros", "--json", "r.json"],
            capture_output=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, inherited_handler),
        )
        return done.returncode, json.loads(Path("r.json").read_text())["interrupted"]

    code, interrupted = hang_up(signal.SIG_DFL)
    assert code and interrupted
    assert hang_up(signal.SIG_IGN) == (0, False)  # Under nohup the run goes on.
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(check, stdout=writer).returncode == 0
    os.close(writer)


def test_kernels_and_tensors_of_the_same_name_are_kept_apart():
    for folder in ("v1", "v2"):
        weights(f"{folder}/model.safetensors")
        Path(f"{folder}/k.py").write_text("from user_kernels import inverted\n")
        samebits("check", f"{folder}/k.py:inverted", *FP8, *NORMAL)
    assert len(list(Path("samebits-out").glob("*.safetensors"))) == 2
    _, document = results_of(*GOOD, "--input", "v1", "--input", "v2")
    assert len({result["case"] for result in document["results"]}) == 2


def test_replay_runs_code_only_if_the_user_names_it():
    Path("k.py").write_text("from user_kernels import inverted\n")
    samebits("check", "k.py:inverted", *FP8, *NORMAL)
    Path("k.py").write_text("open('ran', 'w').close()\nfrom user_kernels import inverted\n")
    (reproducer,) = Path("samebits-out").glob("*.safetensors")
    assert_usage_error(samebits("replay", reproducer), "--backend k.py:inverted")
    assert not Path("ran").exists()
    assert samebits("replay", reproducer, "--backend", "k.py:inverted", "--in-process").code == 1


@pytest.mark.parametrize("name", ["a/b/c/d", "first\nPASSED: 1 valid", "x,y *"])
def test_any_tensor_name_stays_on_its_line_and_can_be_rerun(name):
    finished = samebits(*BAD, "--input", weights("model.safetensors", name))
    assert not any(line.startswith("PASSED") for line in finished.out.splitlines())
    (rerun,) = (line for line in finished.out.splitlines() if line.startswith("Rerun: "))
    assert samebits(*shlex.split(rerun)[2:], "--in-process").code == 1


@pytest.mark.parametrize("index", ["pytorch_model.bin.index.json", "diffusion_pytorch_model.safetensors.index.json"])
def test_a_folder_that_lacks_a_shard_is_refused_by_its_name(index):
    weights("model/one.safetensors")
    if "bin" in index:
        torch.save({"w": torch.ones(4, 128)}, "model/one.bin")
        Path("model/one.safetensors").unlink()
    suffix = index.split(".")[1]
    Path("model", index).write_text(json.dumps({"weight_map": {"w": f"one.{suffix}", "v": f"two.{suffix}"}}))
    assert_usage_error(samebits(*GOOD, "--input", "model"), f"two.{suffix}")


def test_a_quantized_checkpoint_is_said_to_be_one():
    codes = torch.ones(4, 128).to(torch.float8_e4m3fn)
    save_file({"q.weight": codes, "q.weight_scale_inv": torch.ones(4, 128)}, "model.safetensors")
    finished = samebits(*GOOD, "--input", "model.safetensors")
    assert finished.code == 2 and "already quantized" in finished.out + finished.err


@pytest.mark.parametrize(
    "case",
    [f"normal/{2**70}x128/bf16/0", f"normal/4x128/bf16/{2**70}", "ties/65536x65536/bf16/0", f"normal/0x{2**70}/bf16/0"],
)
def test_a_case_beyond_the_limits_is_one_line(case):
    assert_usage_error(samebits(*GOOD, "--cases", case), "limit")


@pytest.mark.parametrize("text", ["a = " + "[" * 100_000, "a" + ".a" * 100_000 + " = 1", "#" * 2**21], ids=len)
def test_toml_beyond_the_limits_is_one_line(text):
    Path("known.toml").write_text(text)
    assert_usage_error(samebits(*GOOD, *NORMAL, "--known", "known.toml"), "limit")


def test_json_beyond_the_limits_is_one_line():
    Path("deep.json").write_text("[" * 100_000)
    with Path("large.json").open("wb") as file:
        file.truncate(2**33)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for name in ("deep.json", "large.json"):
        assert_usage_error(samebits("merge", name), name, "limit")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.1 * before


@pytest.mark.parametrize("typed", ["epsilon=1e4", "scale-floor=2^6", "scale-order=b/Q"])
def test_a_knob_value_is_never_read_as_another(typed):
    recipe = "fp8" if "epsilon" in typed else "nvfp4"
    finished = samebits("check", f"reference,{typed}", "--recipe", recipe, *NORMAL, "--in-process")
    assert_usage_error(finished, typed.partition("=")[2])


def test_a_file_for_another_environment_is_not_imported_here():
    Path("k.py").write_text(
        f"import os, sys\nassert os.getpid() != {os.getpid()}\nsys.path.append({str(Path(KERNELS).parent)!r})\n"
        "from user_kernels import correct\n"
    )
    assert samebits("check", f"k.py:correct,python={sys.executable}", *FP8, *NORMAL).code == 0


def test_a_recording_whose_dialect_needs_a_gpu_is_still_diagnosed():
    Path("k.py").write_text(
        "from zoo.kernels import Nvfp4Packed\ndef f(x):\n    return Nvfp4Packed()(x)\n",
    )
    record = ("record", "k.py:f,packed=high,scales=128x4", "--recipe", "nvfp4", *NORMAL, "--in-process")
    assert samebits(*record, "-o", "saved").code == 0
    manifest = json.loads(Path("saved/manifest.json").read_text())
    manifest["dialects"] = {"nvfp4:rule=static6,block=1x16": {"element-order": "x*rcp~(s*rcp~(G))"}}
    Path("saved/manifest.json").write_text(json.dumps(manifest))
    assert causes_in(results_of("check", "saved", "--in-process")[1]) == {"nibble-order"}


def test_record_takes_an_e4m3_case_and_names_a_tensor_without_values():
    case = ("--recipe", "fp8-experts:pow2=true", "--cases", "normal/256x128/e4m3/0/tokens=1+1", "--in-process")
    assert samebits("record", "reference", *case, "-o", "experts").code == 0
    assert samebits("compare", "experts", "reference", "--in-process").code == 0
    torch.save({"hollow": torch.empty(4, 128, device="meta")}, "model.pt")
    assert_usage_error(samebits("record", "reference", *FP8, "--input", "model.pt", "-o", "saved"), "hollow")


def test_a_small_case_runs_on_one_thread():
    seen = []
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        check_run(lambda x: seen.append(torch.get_num_threads()) or correct(x), "fp8", cases=NORMAL[1])
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)


def test_a_scripts_input_is_python_wherever_its_lines_break():
    for count in range(1, 65):
        x = torch.zeros(4096)
        x[: 61 * count : 61] = -1.25e-7
        scope = {"torch": torch}
        exec(_literal("x", x, Path("unused"), "cpu"), scope)
        assert torch.equal(scope["x"], x)
