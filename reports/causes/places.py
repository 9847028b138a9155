"""Faults in where a kernel reads and writes, and in how it takes a call."""

from .entries import CauseEntry, CauseGroup

_UNLESS_UNDECLARED = (
    "Serious if whatever reads the output expects what was declared. None if only the declaration is missing."
)

LAYOUTS = CauseGroup(
    "Layout",
    "The output is valid once it is rearranged, or under another option of the recipe.",
    {
        "nibble-order": CauseEntry(
            "The two codes of a byte are swapped, or the codes have another packing's order.",
            "Pack and unpack the codes in the order that was declared, or declare the real order with packed=.",
            _UNLESS_UNDECLARED,
        ),
        "transposed-codes": CauseEntry(
            "The codes are transposed.",
            "Store the codes as the input lies, or declare transposed=true.",
            _UNLESS_UNDECLARED,
        ),
        "swizzled-scales": CauseEntry(
            "The scales are swizzled, and were not declared so.",
            "Store and read the scales row by row, or declare their tiles, as in scales=128x4.",
            _UNLESS_UNDECLARED,
        ),
        "unswizzled-scales": CauseEntry(
            "The scales are row-major, and were declared swizzled.",
            "Swizzle the scales as was declared, or declare scales=linear.",
            _UNLESS_UNDECLARED,
        ),
        "transposed-scales": CauseEntry(
            "The scales are transposed, against what was declared.",
            "Transpose the scales, or declare how they lie: scales=transposed, tma or linear.",
            _UNLESS_UNDECLARED,
        ),
        "shifted-scales": CauseEntry(
            "Each scale is in its neighbour's place.", "Correct the scales' index, which is off by one."
        ),
        "misplaced-scales": CauseEntry(
            "The right scales are stored, or read, in an order that no layout has.",
            "Check the strides and the row pitch with which the scales are written or read.",
        ),
        "misplaced-codes": CauseEntry(
            "The right blocks of codes are stored in an order that no layout has.",
            "Check the offsets at which rows and tiles of codes are written.",
        ),
        "local-amax": CauseEntry(
            "Parts of the tensor are quantized with their own amax, and one is stored.",
            "Find the amax of the whole tensor first, and quantize every part with that.",
        ),
        "inverse-scales": CauseEntry(
            "The scales encode where they should decode.",
            "Use the reciprocal of that scale, or declare it as the finding says. Block scales and tensor_scale "
            "decode, and global_scale encodes.",
            _UNLESS_UNDECLARED,
        ),
        "unsigned-codes": CauseEntry(
            "Integer codes are counted up from the lowest, or are not, against what was declared.",
            "Store the codes with the signedness that was declared, or declare the real one with unsigned=.",
            _UNLESS_UNDECLARED,
        ),
        "stored-zero-point": CauseEntry(
            "Zero points are stored, or decoded, with another sign or offset than the codes.",
            "Store and apply zero points so that a value is (code - zero_point) * scale.",
        ),
        "given-scale": CauseEntry(
            "The caller's scale is ignored, or taken from another row, block or expert.",
            "Use the caller's scale as it is, and check which row, block or expert it is read for.",
        ),
        "scale-bias": CauseEntry(
            "E8M0 bytes have another bias than 127.", "Store an exponent plus 127 in each scale byte."
        ),
        "other-recipe": CauseEntry(
            "The output is right for a recipe one option away.",
            "If that recipe is the one that you mean, name it. Otherwise change the kernel's rule to the one that "
            "you named.",
            "None if you only named the wrong recipe. Otherwise it gives other bits than a kernel for your recipe "
            "does.",
        ),
        "undeclared-form": CauseEntry(
            "The output is valid under other options than were declared. The report gives them all.",
            "Add the options that the finding names after the function's name, with commas, or as arguments of the "
            "assertion. Check that they are what your GEMM reads.",
            _UNLESS_UNDECLARED,
        ),
    },
)

SURROUNDINGS = CauseGroup(
    "Surroundings",
    "The same block passes when it is padded, moved, or given other neighbours.",
    {
        "tail": CauseEntry(
            "A last partial tile or block is mishandled.",
            "Mask the loads and stores of the last tile, and load zeros beyond the edge. If it takes only whole "
            "tiles, declare that, as in multiple=128.",
        ),
        "leading-axes": CauseEntry(
            "An input with one axis, or with more than two, is misread.",
            "Fold all leading axes into rows, or declare ndim=2.",
        ),
        "shape": CauseEntry(
            "The kernel goes wrong at some shapes only, as when it has another path for a prefill.",
            "Look at the path or the launch configuration that the failing shape selects.",
        ),
        "index-overflow": CauseEntry(
            "Blocks go wrong from some large index on.",
            "Compute offsets in 64 bits, and check that the grid covers the whole tensor.",
        ),
        "position": CauseEntry(
            "Blocks go wrong in some places of the tensor, and are right in others.",
            "Check how the block's place is worked out from the program's or the thread's index.",
        ),
        "neighbours": CauseEntry(
            "Other blocks leak into this one.",
            "Keep the reduction and any shared buffer within one block, and synchronise before a buffer is used again.",
        ),
        "non-finite-spreads": CauseEntry(
            "A NaN or Inf damages blocks that share no scale with it.",
            "Keep other blocks' elements out with a select, and not by multiplying them by zero.",
        ),
        "idle-rows": CauseEntry(
            "What the rows beyond an expert's count hold leaks into its live rows.",
            "Mask out the rows beyond each expert's count, in the amax too.",
        ),
        "expert-offsets": CauseEntry(
            "The split among experts is off.", "Check how each expert's first row and number of rows are read."
        ),
        "input-dtype": CauseEntry(
            "16-bit input is misread, or computed in its own precision.",
            "Load the input in its real dtype, and convert it to float32 before any arithmetic.",
        ),
    },
)

CALLS = CauseGroup(
    "The call",
    "Another way of making the same call gives other bits, or the call has a side effect.",
    {
        "strides": CauseEntry(
            "A strided view is read as if it were contiguous.",
            "Pass the input's strides to the kernel, call contiguous() first, or raise an error for such a view.",
        ),
        "storage-offset": CauseEntry(
            "A view that starts inside its storage is misread.",
            "Take the pointer from data_ptr(), and raise an error or copy if it is not aligned as the loads need.",
        ),
        "unwritten": CauseEntry(
            "Part of the output is never written.",
            "Write every element of the output, in blocks of zeros too, or allocate it with torch.zeros.",
            "Serious. The output holds whatever was in memory, so a test on fresh memory passes and a long run does "
            "not.",
        ),
        "stale-padding": CauseEntry(
            "Padding that a GEMM reads is never written.",
            "Write zeros into the padding, or allocate the output with torch.zeros.",
            "Serious. A GEMM reads the padding, and gives NaN whenever the stale bytes are NaN.",
        ),
        "nondeterministic": CauseEntry(
            "The same call gives other bits when it is repeated.",
            "Look for a race: a missing barrier, two writers of one byte, or a buffer that is read before it is "
            "written.",
            "Serious. The same input gives different results from call to call.",
        ),
        "shared-state": CauseEntry(
            "One call's data shows in another's result.",
            "Allocate the output and any workspace for each call, or clear them first.",
            "Serious. A result depends on other calls, or is overwritten by them.",
        ),
        "stream": CauseEntry(
            "The kernel does not keep to the current stream.",
            "Launch on torch's current stream, and read no tensor's value on the host.",
            "Serious on any stream but the default one, and in CUDA graphs: it reads or leaves stale data.",
        ),
        "modifies-input": CauseEntry(
            "The call changes its input.",
            "Compute out of place. Note that x.float() and x.contiguous() may return x itself.",
            "Serious. The caller's tensor is overwritten.",
        ),
    },
)
