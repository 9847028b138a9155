"""The package installed in a new environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT

FOLDERS = ("backends", "cases", "harness", "reports")


def run(*command, folder="."):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_does_its_main_job_from_a_folder_with_its_own_backends_and_cases(source):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    offline = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        files = {f"samebits/{file.relative_to('source')}" for file in Path("source").glob("*/**/*.*")}
        run(sys.executable, "-m", "pip", "wheel", *offline, "./source")
        (target,) = Path().glob("*.whl")
        assert {name.replace("harness/toplevel/", "") for name in files} <= set(zipfile.ZipFile(target).namelist())
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
        ):
            run("git", *arguments, folder="source")
        target = f"git+{Path('source').absolute().as_uri()}"

    # The dependencies are borrowed from this environment. Its own samebits is not: .pth files there are not followed.
    venv.create("env", symlinks=True)
    (site,) = Path("env").glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(torch.__file__).parents[1]))
    scripts = Path("env/bin").absolute()
    run(scripts / "python", "-m", "pip", "install", *offline, "--ignore-installed", target)
    shutil.rmtree("source")
    for name in FOLDERS:
        Path("project", name).mkdir(parents=True)
        Path("project", name, "__init__.py").write_text("raise ImportError('this is the user's own package')")

    assert str(site.absolute()) in run(
        scripts / "python", "-c", "import samebits.harness as h; print(h.__file__)", folder="project"
    )
    arguments = ("compare", "reference", "inhouse_triton", "--recipe", "nvfp4:rule=mse,block=1x16", "--cases", "ties")
    assert "PASSED: 3 identical" in run(scripts / "samebits", *arguments, folder="project")
    selection = ("--pyargs", "samebits.harness", "-k", "inhouse_triton and reference and mxfp4 and spread")
    assert "1 passed" in run(scripts / "python", "-m", "pytest", *selection, folder="project")
