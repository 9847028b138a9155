"""JUnit XML. A known difference is a skip of pytest's `xfail` type."""

from collections import Counter
from xml.etree import ElementTree

from . import digest
from .model import Run, Verdict
from .text import describe, printable, sentence


def render(run: Run) -> str:
    suite = ElementTree.Element("testsuite", name="samebits")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {**run.environment, "seed": str(run.seed)}.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(value))
    for remark in digest.remarks(run):
        ElementTree.SubElement(properties, "property", name="remark", value=printable(remark))
    tags: Counter[str] = Counter()

    def add(group: str, name: str, tag: str | None = None, message: str = "", body: str = "", kind: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        tags.update(["tests", tag or ""])
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message), type=kind or tag).text = body

    for result in run.results:
        names = (" vs ".join(result.backends), f"{result.recipe} {result.title}")
        status = run.status(result)
        if status == "passed":
            add(*names)
        elif status == "skipped":
            add(*names, "skipped", result.reason)
        elif status == "known":
            add(*names, "skipped", f"known difference: {sentence(result.causes[0])}", kind="pytest.xfail")
        else:
            tag = "error" if result.verdict is Verdict.ERROR else "failure"
            add(*names, tag, sentence(result.causes[0]), "\n".join(describe(result, run)), result.verdict)
    for info in run.backends:
        if info.reason:
            add(info.name, "availability", "skipped", info.reason)
    for problem in run.problems or ([digest.closing_line(run)] if run.exit_code > 1 else []):
        add("samebits", "run", "failure", problem)

    totals = {"tests": "tests", "failures": "failure", "errors": "error", "skipped": "skipped"}
    suite.attrib.update({name: str(tags[tag]) for name, tag in totals.items()})
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
