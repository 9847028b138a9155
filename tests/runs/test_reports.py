import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from support import KERNELS, assert_usage_error, samebits, task

from samebits.reports import json_report

HOSTILE = "[bold red]w[/] <script>document.title='x'</script> | ``` \x1b[31m"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


@pytest.fixture
def finished():
    """A run with a mismatch in a tensor with a hostile name, and an error with a hostile message."""
    save_file(
        {HOSTILE: task("fp8", "normal/64x512/bf16/0").x, "nan": task("fp8", "nan/4x256/bf16/0").x}, "w.safetensors"
    )
    files = ("--json", "r.json", "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md")
    backends = f"reference,reference,rounding=truncate,{KERNELS}:hostile_error"
    return samebits(
        "--backend", backends, "--recipe", "fp8", "--input", "w.safetensors", "--in-process", "--no-shrink", *files
    )


def test_the_terminal_shows_names_as_text(finished):
    assert (
        finished.code == 1 and SHOWN in finished.out and "[bold red]x[/]" in finished.out and "\x1b" not in finished.out
    )


def test_json_is_strict_and_reads_back(finished):
    text = Path("r.json").read_text()
    document = json.loads(text, parse_constant=pytest.fail)
    assert document["verdict"] == "wrong" and f"w.safetensors:{HOSTILE}" in {r["case"] for r in document["results"]}
    assert json_report.render(json_report.read(Path("r.json"))) == text


def test_a_value_of_another_type_in_a_result_is_named_with_its_place(finished):
    document = json.loads(Path("r.json").read_text())
    document["results"][1]["backends"] = "reference"
    Path("r.json").write_text(json.dumps(document))
    assert_usage_error(samebits("merge", "r.json"), "r.json", "damaged", "results[1].backends")


def test_junit_is_well_formed_and_counts_right(finished):
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == (
        "6",
        "2",
        "2",
    )  # Raising on NaN is a refusal.
    assert any(SHOWN in case.get("name") for case in suite.iter("testcase"))
    assert "]]> & | done" in suite.find("testcase/error").get("message")


def test_markdown_renders_no_markup_from_the_run(finished):
    html = MarkdownIt("commonmark", {"html": True}).enable("table").render(Path("r.md").read_text())
    assert "<script" not in html and "<img" not in html and "&lt;script&gt;" in html and "&lt;img" in html
    assert html.count("<strong>Fix:</strong>") == 2 and html.count("<h2>") == 1


@pytest.fixture
def browser():
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as opened:
        yield opened


@pytest.mark.slow
def test_the_page_is_filtered_by_library_and_by_recipe(browser):
    from selenium.webdriver.support.select import Select

    backends = "reference,torchao,modelopt"
    samebits("--backend", backends, "--cases", "normal,zeros", "--in-process", "--html", "r.html")
    browser.get(Path("r.html").absolute().as_uri())

    def shown(library, recipe):
        for menu, text in (("library", library), ("recipe", recipe)):
            Select(browser.find_element("id", menu)).select_by_visible_text(text)
        return [
            each.text for each in browser.find_elements("css selector", ".finding > summary") if each.is_displayed()
        ]

    everything = shown("all", "all")
    assert browser.find_element("tag name", "body").text.startswith("PASSED: nothing new")
    assert shown("torchao", "all") == [text for text in everything if "torchao" in text] != everything
    assert any("[zero-tensor]" in text for text in shown("modelopt", "nvfp4 (any)"))
    of_mxfp4 = shown("modelopt", "mxfp4 (any)")
    assert any("[tie-rule]" in text for text in of_mxfp4) and not any("[zero-tensor]" in text for text in of_mxfp4)


@pytest.mark.slow
def test_the_page_in_a_real_browser(finished, browser):
    browser.get(Path("r.html").absolute().as_uri())

    def found(selector):
        return browser.find_elements("css selector", selector)

    assert browser.title == "samebits: failed" and not found("script, img")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert "document.title='x'</script>" in found("body")[0].text and found("span.wrong")[0].text == "wrong"
    assert found(".heat rect")[0].size["width"] > 0 and found("pre mark")[0].is_displayed()
    below, above = (level.rect["x"] for level in found(".number-line .level line")[:2])
    assert below < found(".number-line .disputed line")[0].rect["x"] < above
    assert len(found("details .number-line")[0].find_elements("css selector", ".choice")) == 2
