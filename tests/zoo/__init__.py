"""Correct and faulty quantizers, to test the tester. `python -m zoo`, run in `tests/`, prints the score."""

from support import check_run


def check(kernel, options, **selection):
    """The run of `samebits check` on a kernel."""
    return check_run(kernel(), kernel.recipe, **selection, **options)


def causes(run):
    return {cause.id for result in run.results for cause in result.causes}


def named(run):
    return {cause for cause in causes(run) if not cause.startswith("unexplained")}
