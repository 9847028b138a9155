"""Follows a page of the manual as a reader would: each command runs, and must print what the page shows.

A `python` or `diff` block whose first line is a comment with a file's name writes or edits that file.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ON_A_GPU = "<!-- needs a GPU -->"
# It is the command that runs this test.
NOT_RUN = "make test"


def blocks_of(page, on_a_gpu=False):
    tokens = MarkdownIt().parse(page.read_text())
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence" and on_a_gpu == bool(before and before.content.strip() == ON_A_GPU):
            yield token.info, token.content


def is_shown_by(shown, printed):
    """Lines may be folded anywhere, and `...` stands for anything."""
    pattern = ".*".join(re.escape(" ".join(piece.split())) for piece in shown.split("..."))
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


class Reader:
    """Someone with a shell, in a folder."""

    def __init__(self, folder, **variables):
        self.folder = Path(folder).absolute()
        self.variables = {**os.environ, "GITHUB_STEP_SUMMARY": str(self.folder / "summary.md"), **variables}
        self.commands = 0

    def follow(self, page, on_a_gpu=False):
        for language, text in blocks_of(page, on_a_gpu):
            named = re.match(r"# (\S+\.\w+)\n", text)
            if language == "sh":
                for command in text.splitlines():
                    self.run(command, succeeds=True)
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                    printed = self.run(command, succeeds=not re.search(r"FAILED|is wrong|declared", shown))
                    assert is_shown_by(shown, printed), f"{command} printed:\n{printed}"
            elif language == "yaml":
                self.run_workflow(text)
            elif named:
                self.write(self.folder / named[1], language, text[named.end() :])

    def write(self, file, language, text):
        if language == "diff":
            old, new = ("".join(re.findall(f"^[{sign}](.*\n)", text, re.M)) for sign in "-+")
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif file.exists():  # The page quotes it.
            assert text in file.read_text()
        else:
            file.write_text(text)

    def run_workflow(self, text):
        import yaml  # A GPU runner need not have it.

        for job in yaml.safe_load(text)["jobs"].values():
            variables = job["env"] | {"SAMEBITS": self.variables["SAMEBITS"]}
            for command in (step["run"] for step in job["steps"] if "run" in step):
                self.run(command, succeeds=True, **variables)

    def run(self, command, succeeds, **variables):
        if command.startswith("cd "):
            self.folder /= command.removeprefix("cd ")
            return ""
        if command.startswith(NOT_RUN):
            return ""
        # The checkout has the environment that make would otherwise take minutes to set up.
        folder = ROOT if command.startswith("make ") else self.folder
        finished = subprocess.run(
            ["bash", "-c", command], capture_output=True, text=True, cwd=folder, env=self.variables | variables
        )
        assert finished.returncode == (0 if succeeds else 1), f"{command}\n{finished.stdout}{finished.stderr}"
        self.commands += 1
        return finished.stdout


def cloned():
    for name in ("backends", "cases", "harness", "reports", "docs"):
        shutil.copytree(ROOT / name, f"clone/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "clone")
    return Path("clone").absolute()


def with_this_environment(**variables):
    return {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **variables}
