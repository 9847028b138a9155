"""Findings without a proven cause, and calls without an output."""

from .entries import CauseEntry, CauseGroup

UNEXPLAINED = CauseGroup(
    "Unexplained",
    "No experiment succeeded, so the id names the rule that was broken.",
    {
        "unexplained": CauseEntry(
            "Both sides are valid, and no known arithmetic reproduces both.",
            "Run samebits explain on each backend, which shows the first block that no known arithmetic gives.",
        ),
        "undiagnosed": CauseEntry(
            "The output is wrong, and its cause has not been looked for yet, as in an interrupted run.",
            "Run it again to the end, to get the cause.",
        ),
        "unexplained-amax": CauseEntry(
            "The tensor's amax is not exact.", "Return the exact largest magnitude of the input, in float32."
        ),
        "unexplained-tensor-scale": CauseEntry(
            "The tensor's scale is not what the recipe gives.",
            "Compute the tensor's scale from the exact amax, in float32.",
        ),
        "unexplained-zero-point": CauseEntry(
            "A zero point does not put the block's range onto the codes.",
            "Compute the zero point as round(lowest code - minimum / scale).",
        ),
        "unexplained-value": CauseEntry(
            "A fake quantizer's value is no code times a valid scale.",
            "Check that the recipe names the kernel's block and format. Returning codes and scales, and not values, "
            "lets samebits say more.",
            "Not known. The values are not ones that this format holds, so they do not show what it costs.",
        ),
        "unexplained-scale": CauseEntry(
            "A scale is not what the recipe's rule gives.",
            "Check that the recipe names the kernel's block, rule and format. Then compare its scale with the "
            "expected one in the block.",
        ),
        "unexplained-selection": CauseEntry(
            "The four-over-six candidate with the larger error was chosen.",
            "Check how the two candidates' errors are measured and compared.",
        ),
        "unexplained-nearest": CauseEntry(
            "A code is not the nearest one under the stored scale.",
            "The scales are right, so look at how an element is scaled and rounded. The block marks the wrong codes.",
        ),
        "unexplained-neighbour": CauseEntry(
            "A stochastic code is not one of the value's two neighbours.",
            "Keep the noise within one step of the format, measured at the value's own size.",
        ),
        "unexplained-tie": CauseEntry(
            "An exact tie did not go to the even code.", "Round exact ties to the even code."
        ),
        "unexplained-saturation": CauseEntry(
            "A value beyond the largest code did not saturate.",
            "Clamp the scaled value to the format's largest magnitude before converting it.",
        ),
        "unexplained-not-finite": CauseEntry(
            "Finite input gave NaN or Inf.",
            "Look for a division by zero, an overflow, or a cast that does not saturate.",
        ),
        "unexplained-no-such-code": CauseEntry(
            "A code has more bits than the element format.",
            "Return one code in each byte, or declare how they are packed, as in packed=low.",
        ),
        "unexplained-decode": CauseEntry(
            "A decoded value is not its code times its scale.",
            "Compare the decoder's values with the expected ones in the block. Each should be its code times its "
            "scale.",
        ),
    },
)

FAILURES = CauseGroup(
    "Errors",
    "The call gave no output. In a call variation its name is appended, as in `crash-on-misaligned`.",
    {
        "exception": CauseEntry(
            "It raised an exception.",
            "Fix what raises. If the kernel is not meant for such input, declare what it takes with dtypes=, ndim= "
            "or multiple=, or raise NotImplementedError.",
        ),
        "output-form": CauseEntry(
            "Its output has the wrong keys, dtype or shape.",
            "Add any options that are named above after the function's name, with commas. If there are none, check "
            "that the recipe has the kernel's block, such as block=row or block=tensor.",
            "Not known yet. The output could not be read, so nothing in it was judged.",
        ),
        "out-of-memory": CauseEntry(
            "It ran out of memory.",
            "Free the memory that other processes hold, or have the kernel decline an input of this size.",
        ),
        "crash": CauseEntry(
            "Its process ended, or CUDA broke for that process.",
            "Look for a read or a write out of bounds, or a misaligned load. On a GPU, compute-sanitizer finds the "
            "line.",
            "Serious. The whole process is lost, and not only the call.",
        ),
        "hang": CauseEntry(
            "It gave no answer in time.",
            "Look for a loop or a barrier that never ends. If it is only slow, as when it compiles, raise --timeout.",
            "Serious, unless it is only slow. The call did not return.",
        ),
    },
)
