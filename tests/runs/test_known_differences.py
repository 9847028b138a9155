from dataclasses import replace
from pathlib import Path

import pytest
from support import KERNELS, assert_usage_error, backend, results_of, samebits

from samebits.harness.run import known_files
from samebits.reports.model import BackendInfo

ENTRY = """[[difference]]
backend = "torchao"
versions = ">=0.18,<0.19"
hardware = ["cpu", "sm_90"]
recipe = "nvfp4"
cause = "zero-tensor"
reason = "Divides 0 by 0."
witness = { recipe = "nvfp4", case = "zeros/16x16/bf16/0" }
"""
SURVEY = (
    "--backend",
    "reference,torchao",
    "--recipe",
    "nvfp4",
    "--no-shipped",
    "--no-shrink",
    "--in-process",
    "--cases",
)


def entries(data):
    Path("mine.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return known_files.read(Path("mine.toml"))


def test_an_entry_excuses_its_own_cause_and_no_other():
    backend("torchao")
    assert samebits(*SURVEY, "zeros").code == 1
    known_files.LOCAL.write_text(ENTRY)
    excused = samebits(*SURVEY, "zeros")
    assert excused.code == 0 and "Known difference: Divides 0 by 0." in excused.out
    assert samebits(*SURVEY, "zeros,tiny").code == 1
    compared = samebits("compare", "reference", "torchao", *SURVEY[2:], "zeros")
    assert compared.code == 1 and "Known difference: Divides 0 by 0." in compared.out


def test_an_entry_that_no_longer_reproduces_is_flagged():
    backend("torchao")
    entries(ENTRY.replace('"zeros/', '"normal/'))
    finished = samebits(*SURVEY, "zeros", "--known", "mine.toml")
    assert finished.code == 1 and "no longer reproduces" in finished.out and "mine.toml, entry 1" in finished.out


def as_shipped_for_an_older_release(monkeypatch, text):
    backend("torchao")
    shipped = [replace(entry, is_shipped=True) for entry in entries(text.replace(">=0.18,<0.19", ">=0.1,<0.2"))]
    monkeypatch.setattr(known_files, "load", lambda *_, **__: shipped)


def test_a_shipped_entry_holds_in_a_newer_release_while_its_witness_shows_it(monkeypatch):
    as_shipped_for_an_older_release(monkeypatch, ENTRY)
    finished = samebits(*SURVEY, "normal,zeros")
    assert finished.code == 0 and "Known difference: Divides 0 by 0." in finished.out


def test_once_it_does_not_that_is_good_news_and_it_excuses_nothing(monkeypatch):
    as_shipped_for_an_older_release(monkeypatch, ENTRY.replace('"zeros/', '"normal/'))
    finished = samebits(*SURVEY, "normal")
    assert finished.code == 0 and "Good news: torchao" in finished.out
    assert samebits(*SURVEY, "normal,zeros").code == 1


def test_the_report_says_that_a_release_is_newer_than_those_tried(monkeypatch):
    adapter = type(backend("torchao"))
    monkeypatch.setattr(adapter, "library", replace(adapter.library, newest="0.1"))
    assert "is newer than 0.1, the last release" in samebits(*SURVEY, "normal").out


def test_a_users_kernel_can_have_entries():
    entries(f"""[[difference]]
backend = '{KERNELS}:inverted'
cause = "inverse-scales"
reason = "Until the next release."
witness = {{ recipe = "fp8", case = "ties/4x256/bf16/0" }}""")
    arguments = ("--backend", f"reference,{KERNELS}:inverted", "--recipe", "fp8", "--cases", "normal", "--in-process")
    assert samebits(*arguments, "--known", "mine.toml", "--require", "valid").code == 0


@pytest.mark.parametrize(
    ("name", "version", "hardware", "applies"),
    [
        ("torchao", "0.18.0+git1", "cpu", True),
        ("torchao@last-night", "0.18.1", "sm_90", True),
        ("torchao", "0.19.0.dev1", "cpu", False),
        ("torchao", "0.18.0", "sm_100", False),
        ("torchao_triton", "0.18.0", "sm_90", False),
    ],
)
def test_an_entry_is_for_one_backend_version_range_and_hardware(name, version, hardware, applies):
    assert entries(ENTRY)[0].applies_to(BackendInfo(name, version, hardware=hardware), "2.13.0") == applies


@pytest.mark.parametrize(
    "saved",
    [
        ENTRY.encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace("\n", "\r\n"),
        ENTRY.replace("backend", "Backend")
        .replace("difference", "DIFFERENCE")
        .replace("torchao", "TorchAO")
        .replace("sm_90", "SM90"),
    ],
)
def test_toml_as_people_save_it_reads_the_same(saved):
    assert entries(saved) == entries(ENTRY)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("reason", "reson", ["mine.toml, entry 1", "did you mean reason"]),
        ("[[difference]]", "[[diference]]", ["mine.toml", "did you mean difference"]),
        ("case =", "cse =", ["did you mean case"]),
        ('cause = "zero-tensor"\n', "", ["cause is missing"]),
        ('">=0.18,<0.19"', "0.18", ["versions must be text"]),
        ('">=0.18,<0.19"', '"about 1"', ["mine.toml, entry 1"]),
        ('"torchao"', '"torchao', ["mine.toml", "line 2"]),
    ],
)
def test_a_mistake_names_its_file_and_the_way_out(old, new, words):
    Path("mine.toml").write_text(ENTRY.replace(old, new))
    assert_usage_error(samebits("--known", "mine.toml"), *words)


def test_shipped_entries_are_distinct_and_excuse_nothing_unexplained():
    shipped = known_files.shipped_entries()
    scopes = {
        (each.backend, each.cause, each.recipes or each.witness.recipe, each.witness.against, str(each.torch))
        for each in shipped
    }
    assert len(scopes) == len(shipped)
    assert not [entry for entry in shipped if "unexplained" in entry.cause or entry.backend.startswith("inhouse")]


def test_shards_merge_into_the_whole_and_a_missing_one_is_noticed():
    arguments = ("--backend", "reference,inhouse_triton", "--recipe", "mxfp4", "--cases", "ties,zeros", "--in-process")
    _, whole = results_of(*arguments)
    for shard in (1, 2, 3):
        assert samebits(*arguments, "--shard", f"{shard}/3", "--json", f"{shard}.json").code == 0
    Path("results.json").unlink()
    finished, merged = results_of("merge", "1.json", "2.json", "3.json")
    assert finished.code == 0 and sorted(map(str, merged["results"])) == sorted(map(str, whole["results"]))
    partial = samebits("merge", "1.json", "3.json")
    assert partial.code == 1 and "Shard 2/3 is missing" in partial.out
    samebits(*arguments, "--shard", "2/3", "--seed", 1, "--json", "2.json")
    assert "different seeds or options" in samebits("merge", "1.json", "2.json", "3.json").out


@pytest.mark.parametrize(
    ("listed", "applies"), [("sm_90", False), ("sm_100", False), ("cuda", True), ("sm_100a emulated on sm_90", True)]
)
def test_emulated_hardware_has_a_name_of_its_own(listed, applies):
    Path("k.toml").write_text(f"""[[difference]]
        backend = "flashinfer"
        hardware = "{listed}"
        cause = "input"
        reason = "It flushes."
        witness = {{ recipe = "nvfp4", case = "smallest/128x256/bf16/0" }}""")
    (entry,) = known_files.read(Path("k.toml"))
    assert entry.applies_to(BackendInfo("flashinfer", hardware="sm_100a emulated on sm_90"), "2.13") == applies
