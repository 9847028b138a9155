"""JUnit XML. A known or allowed difference is a skip of pytest's `xfail` type."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree

from .model import Result, Run, Verdict
from .plain import as_text
from .wording import answer, extent
from .wording.accounts import deciding_headline
from .wording.next_steps import ON_THE_COMMAND_LINE
from .wording.outline import failure_outline
from .words import printable

_MOST_LISTED = 5000
"""In a larger run, a pair's results for one recipe share a test case, unless they fail."""


def render(run: Run) -> str:
    suite = ElementTree.Element("testsuite", name="samebits")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {**run.environment, "seed": str(run.seed)}.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(value))
    for remark in extent.remarks(run):
        ElementTree.SubElement(properties, "property", name="remark", value=printable(remark))
    tags: Counter[str] = Counter()

    def add(group: str, name: str, tag: str | None = None, message: str = "", body: str = "", kind: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        tags.update(["tests", tag or ""])
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message), type=kind or tag).text = body

    for name, status, result in _listed(run):
        group = " vs ".join(result.backends)
        if status == "passed":
            add(group, name)
        elif status == "skipped":
            add(group, name, "skipped", result.reason)
        elif status == "failed":
            tag = "error" if result.verdict is Verdict.ERROR else "failure"
            add(group, name, tag, deciding_headline(result, run), _story(result, run), result.verdict)
        else:
            add(group, name, "skipped", f"{status} difference: {deciding_headline(result, run)}", kind="pytest.xfail")
    for info in run.backends:
        if info.reason:
            add(info.name, "availability", "skipped", info.reason)
    for complaint in answer.complaints(run) or ([answer.closing_line(run)] if run.exit_code > 1 else []):
        add("samebits", "run", "failure", complaint)

    totals = {"tests": "tests", "failures": "failure", "errors": "error", "skipped": "skipped"}
    suite.attrib.update({name: str(tags[tag]) for name, tag in totals.items()})
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _story(result: Result, run: Run) -> str:
    """The report of a run that had this result alone."""
    alone = replace(run, results=(result,), problems=(), notes=(), untested=(), bad_input=())
    return as_text(failure_outline(alone, ON_THE_COMMAND_LINE))


def _listed(run: Run) -> Iterator[tuple[str, str, Result]]:
    """Each test case's name and status, and the result that it shows."""
    pooled: dict[tuple[tuple[str, ...], str, str], Result] = {}
    for result in run.results:
        status = run.status(result)
        if status == "failed" or len(run.results) <= _MOST_LISTED:
            yield f"{result.recipe} {result.title}", status, result
        else:
            pooled.setdefault((result.backends, result.recipe, status), result)
    for (_, recipe, status), result in pooled.items():
        yield f"{recipe} {status} cases", status, result
