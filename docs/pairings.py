"""Which trainer and which server give the same bits. Run as a script, on Hopper, it measures that: make pairings"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

from samebits.reports import json_report
from samebits.reports.model import Reach, Verdict
from samebits.reports.words import share

MEASURED = Path(__file__).with_suffix(".json")

ORDINARY = [f"{family}/1024x1024/bf16/{seed}" for family in ("normal", "heavy-tails") for seed in range(2)]
EDGE_FAMILIES = ("ties", "boundaries", "scale-ties", "powers", "spread", "saturation", "tiny", "signed-zeros", "zeros")
EDGE = [f"{family}/256x512/bf16/0" for family in EDGE_FAMILIES]


class Use(NamedTuple):
    title: str
    recipe: str
    trainers: tuple[str, ...]
    servers: tuple[str, ...]
    """With the tools that write checkpoints for them."""


TE = "transformer_engine"
FAST_TE = "transformer_engine,fast-math=true"
EXACT_FLASHINFER = "flashinfer,fast-math=false"
USES = (
    Use(
        "NVFP4, a scale for the tensor",
        "nvfp4:rule=static6,block=1x16",
        (TE, FAST_TE, "fouroversix_cuda", "torchao"),
        ("flashinfer", EXACT_FLASHINFER, "modelopt", "compressed_tensors", "mlx"),
    ),
    Use(
        "NVFP4, a scale for each token",
        "nvfp4:rule=static6,block=1x16,scale=row",
        (TE, FAST_TE),
        ("flashinfer", EXACT_FLASHINFER),
    ),
    Use(
        "NVFP4, four-over-six",
        "nvfp4:rule=mse,block=1x16",
        (TE, "fouroversix_cuda"),
        ("flashinfer", EXACT_FLASHINFER),
    ),
    Use(
        "MXFP8, exponents rounded up",
        "mxfp8:rule=rceil,element=e4m3",
        (TE, "torchao", "torchao_triton"),
        ("flashinfer", "modelopt", "mlx"),
    ),
    Use("MXFP8, exponents rounded to even", "mxfp8:rule=even,element=e4m3", ("torchao",), ("compressed_tensors",)),
    Use(
        "FP8, groups of 128",
        "fp8:block=1x128,pow2=false,element=e4m3",
        (TE, "torchao", "torchao_triton"),
        ("vllm", "flashinfer", "torchao_inference"),
    ),
    Use(
        "FP8, groups of 128 with power-of-two scales",
        "fp8:block=1x128,pow2=true,element=e4m3",
        (TE,),
        ("vllm", "vllm,packed=true", "flashinfer"),
    ),
    Use(
        "FP8, 128x128 tiles",
        "fp8:block=128x128,pow2=false,element=e4m3",
        (TE, "torchao", "torchao_triton"),
        ("modelopt", "compressed_tensors", "torchao_inference"),
    ),
    Use(
        "FP8, a scale for each row",
        "fp8:block=row,pow2=false,element=e4m3",
        ("torchao",),
        ("vllm", "modelopt", "compressed_tensors", "torchao_inference"),
    ),
    Use(
        "FP8, a scale for the tensor",
        "fp8:block=tensor,pow2=false,element=e4m3",
        (TE, "torchao"),
        ("vllm", "modelopt", "compressed_tensors", "torchao_inference"),
    ),
    Use("FP8, a given scale for the tensor", "fp8:block=tensor,pow2=false,element=e4m3,scale=given", (TE,), ("vllm",)),
)


def command_for(use):
    command = [sys.executable, "-m", "samebits", "--recipe", use.recipe, "--cases", ",".join(ORDINARY + EDGE)]
    command += ["--backend", ",".join(use.trainers + use.servers), "--no-shrink", "--no-shipped"]
    return command if use.recipe.startswith("fp8") else [*command, "--emulate", "blackwell"]


def run_of(use):
    """Differences are expected, so the command's exit code says nothing."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command_for(use), "--json", "results.json"], cwd=folder, stdout=subprocess.DEVNULL)
        return json_report.read(Path(folder, "results.json"))


def tally(results):
    """How many scales and codes differ, of how many, and why. Every case must have been compared."""
    counts = defaultdict(lambda: [0, 0])
    causes = {}
    for result in results:
        if result.verdict in (Verdict.SKIPPED, Verdict.ERROR):
            raise SystemExit(f"{result.backends} were not compared on {result.case}: {result.reason or result.causes}")
        for stage in result.stages:
            if stage.field in ("scales", "codes"):
                counts[stage.field][0] += stage.differing
                counts[stage.field][1] += stage.total
        causes |= {cause.id: cause.backend for cause in result.causes}
    return {**counts, "causes": dict(sorted(causes.items()))}


def measure(use, run):
    names = {info.spec: info.name for info in run.backends}
    pairs = []
    for trainer, server in product(use.trainers, use.servers):
        results = [result for result in run.results if set(result.backends) == {names[trainer], names[server]}]
        by_reach = {
            reach.value: tally(result for result in results if result.reach is reach)
            for reach in (Reach.ORDINARY, Reach.EDGE)
        }
        pairs.append({"trainer": trainer, "server": server, **by_reach})
    versions = {info.spec.partition(",")[0]: info.version for info in run.backends}
    machine = f"{run.environment['hardware']}, torch {run.environment['torch']}"
    return {"title": use.title, "recipe": use.recipe, "machine": machine, "versions": versions, "pairs": pairs}


def describe(tallied):
    """For a cell of the page."""
    if not tallied["causes"]:
        return "**same**"
    differing = [f"{share(*tallied[field])} of {field}" for field in ("scales", "codes") if tallied[field][0]]
    causes = [
        f"`{cause}` ({backend.partition(',')[0]} is wrong)" if backend else f"`{cause}`"
        for cause, backend in tallied["causes"].items()
    ]
    return f"{', '.join(differing) or 'the tensor scale'}: {', '.join(causes)}"


if __name__ == "__main__":
    with ThreadPoolExecutor(len(USES)) as pool:
        MEASURED.write_text(json.dumps(list(map(measure, USES, pool.map(run_of, USES))), indent=1) + "\n")
