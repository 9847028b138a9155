"""The commands that describe or measure, rather than pass or fail. `actions/` has what they do."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import BACKEND_HELP, BackendArgument, Inputs, JsonFile, Process, Recipes, grouped


@grouped
def backends(process: Process, recipe: Recipes = None, json: JsonFile = None) -> int:
    """List what runs here, what it offers, and why the rest does not."""
    from .actions.backends import list_backends

    return list_backends(process, recipe or [], json)


@grouped
def explain(
    backend: BackendArgument,
    process: Process,
    recipe: Recipes = None,
    seed: Annotated[int, Option(min=0, help="The seed of the probes.")] = 0,
    json: JsonFile = None,
) -> int:
    """Infer a backend's dialect by probing, then confirm it on fresh cases. Exits 1 if some stays unexplained."""
    from .actions.explain import explain_backend

    return explain_backend(backend, process, recipe or [], seed, json)


@grouped
def record(
    backend: BackendArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where the recording goes.")],
    inputs: Inputs,
    process: Process,
) -> int:
    """Save a backend's outputs. The folder is then a backend wherever a name is, on any machine."""
    from .actions.record import record_backend

    return record_backend(backend, output, inputs.request(), process)


@grouped
def accuracy(
    inputs: Inputs,
    process: Process,
    backend: Annotated[str, Option(help=BACKEND_HELP)] = "reference",
    json: JsonFile = None,
) -> int:
    """Round-trip error by recipe and distribution, or on real tensors."""
    from .actions.accuracy import show_accuracy

    return show_accuracy(backend, inputs.request(), process, json)


def prepare(
    library: Annotated[
        list[str] | None,
        Argument(
            help="fouroversix, transformer_engine or flashinfer. By default, those installed.", show_default=False
        ),
    ] = None,
    download: Annotated[
        bool, Option("--download", help="Let pip fetch the source releases and the compiler that a build needs.")
    ] = False,
    source: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A source release, or a folder that holds some. Repeatable.")
    ] = None,
) -> int:
    """Build libraries' Blackwell kernels for --emulate blackwell. It needs nvcc, and no GPU."""
    from .actions.prepare import prepare_libraries

    return prepare_libraries(library or [], download, source or [])


def bench(
    recipe: Recipes = None,
    size: Annotated[int | None, Option(min=128, metavar="N", help="An N by N input: 8192, or 1024 on a CPU.")] = None,
    rows: Annotated[
        int | None, Option(min=1, metavar="M", help="Give the kernels M rows of N, as in decoding.")
    ] = None,
    harness: Annotated[bool, Option("--harness", help="Time the harness itself, not the kernels.")] = False,
    gemm: Annotated[bool, Option("--gemm", help="Time only the default check of a GEMM.")] = False,
    audit: Annotated[
        bool, Option("--audit", help="Time audits of a model N/2 wide. On a GPU it writes 26 GB.")
    ] = False,
    json: JsonFile = None,
) -> int:
    """Time our kernels beside every peer that runs here and a plain copy. Bits are checked first."""
    from .actions.bench import bench_harness, bench_kernels

    if harness or gemm or audit:
        return bench_harness(size, gemm, audit, json)
    return bench_kernels(recipe or [], size, rows, json)
