"""Faults and dialects of GEMMs, and what to change in a GEMM for the causes that quantizers have too."""

from .entries import CauseEntry, CauseGroup

GEMM_FAULTS = CauseGroup(
    "GEMMs",
    "A wrong way to compute the product gives every wrong output under two sets of scales, or the result is valid once "
    "one thing about the operands is changed.",
    {
        "repeated-scale": CauseEntry(
            "A scale is applied more than once.",
            "Apply each scale once. A block's scale belongs on that block's sum, and not on the running one.",
        ),
        "misdecoded-scales": CauseEntry(
            "Scales of some sizes are decoded as others.",
            "Use each scale exactly, with no floor, cap or rounding. Where scales are bytes, E8M0's 0 is 2^-127, and "
            "E4M3 has subnormals.",
        ),
        "zero-scales": CauseEntry(
            "A block of zeros, or a scale of zero, spoils results.",
            "Do not divide by a scale, or guard the division. Padding tokens and pruned weights give such blocks.",
        ),
        "inexact-scales": CauseEntry(
            "Results are off by float32 roundings, although every scale is a power of two.",
            "Use each scale as it is given. If the kernel has to derive it from something else, accept this cause.",
        ),
        "misdecoded-codes": CauseEntry(
            "Some codes are decoded as other values.",
            "Check the table or the bit operations that decode them, and that the recipe names the kernel's format.",
        ),
        "dropped-terms": CauseEntry(
            "A run of K is left out of the sum.",
            "Round the number of tiles and of splits up, and mask the last one. If it takes only whole tiles, declare "
            "that, as in multiple=128.",
        ),
        "repeated-terms": CauseEntry(
            "A run of K is counted more than once.",
            "Mask the last tile and do not shift or wrap it, and check that the splits of K do not overlap.",
        ),
        "carried-sums": CauseEntry(
            "An output holds the terms of other outputs as well as its own.",
            "Clear the accumulator for each tile that a program takes on, and let no two tiles add to one place.",
        ),
        "narrow-sums": CauseEntry(
            "Partial sums are kept in 16 bits.",
            "Accumulate in float32 or int32, between the splits of K too, and round once at the end. For torch's "
            "own matmul, turn off torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction or its twin.",
        ),
        "early-narrowing": CauseEntry(
            "The sum is rounded to 16 bits before its scales are applied.",
            "Apply every scale to the float32 sum, and round once at the end.",
        ),
        "narrow-scales": CauseEntry(
            "Scales are rounded to 16 bits.",
            "Keep the scales in float32. Only a weight-only kernel may round them, to the activations' dtype.",
        ),
        "narrow-operands": CauseEntry(
            "An operand's values lose bits before they are multiplied.",
            "Multiply the codes and scale the sum, or keep the values in float32, as with input_precision='ieee'.",
        ),
        "narrow-output": CauseEntry(
            "The result passes through a narrower dtype than the one that is returned.",
            "Round once, from float32. If only the wrapper widens the result, return it as the kernel gives it.",
        ),
        "output-rounding": CauseEntry(
            "The result is not rounded to nearest even.", "Round the float32 result to nearest, with ties to even."
        ),
        "output-factor": CauseEntry(
            "Results are off by a constant factor.",
            "Look for a constant that is applied twice or not at all, or for a format with another exponent bias.",
        ),
        "misplaced-outputs": CauseEntry(
            "The right results are stored in the wrong places.",
            "Check the offsets at which tiles are stored, and any permutation of the weight's rows.",
        ),
        "wrong-bias": CauseEntry(
            "The bias is left out or misapplied.",
            "Add each column's own bias with all of its bits, after the scales, and once however K is split.",
        ),
        "reads-beyond": CauseEntry(
            "It reads past the end of a tensor, and uses what it finds.",
            "Mask every load of the last tile, those of scales too. Zero times NaN is NaN, so one mask is not enough.",
            "Serious. The result depends on whatever lies next in memory, so a test on fresh memory may pass.",
        ),
        "writes-beyond": CauseEntry(
            "It writes outside its output.",
            "Mask the stores of the last tile, and respect the output's strides.",
            "Serious. It overwrites whatever lies next in memory.",
        ),
        "padding-leak": CauseEntry(
            "The padding of a layout of scales reaches the results.",
            "Mask the rows that pad the scales, and keep them out of any maximum or reduction.",
            "Serious. Quantizers leave anything in that padding.",
        ),
        "expert-leak": CauseEntry(
            "One expert's rows are multiplied with another's weight or scales.",
            "Check that the weight, each of its scales and the bias all move on with the expert.",
        ),
        "unexplained-result": CauseEntry(
            "The result is not the product, and no experiment has shown why.",
            "Check that --a, --b and the options say how the kernel takes its operands. Then start from the shapes "
            "and the block of K that are named.",
        ),
    },
)

GEMM_DIALECTS = CauseGroup(
    "Differences between valid GEMMs",
    "Both are valid, and a probe of that step gives different answers.",
    {
        "output-dtype": CauseEntry("They return different dtypes.", "Have both return the same dtype."),
        "weight-rounding": CauseEntry(
            "They round a weight's code, scale or value at different steps.",
            "Round at the same steps on both sides, or store scales that the activations' dtype holds exactly.",
        ),
        "accumulator": CauseEntry(
            "Their accumulators keep different numbers of bits, or move to float32 at different intervals.",
            "Turn fast accumulation off on both sides, or on on both.",
        ),
        "order-of-scales": CauseEntry(
            "They apply the two scales in different orders.",
            "Use the same order on both sides, or scales that are powers of two.",
        ),
        "order-of-sums": CauseEntry(
            "Their single products agree, and they add their terms in different orders.",
            "Use the same kernel on both sides. The order follows from the tiles and the splits of K.",
        ),
    },
)

_DECLARE = "If the kernel is meant to take them so, declare that after its name, as in {}."

GEMM_FIXES = {
    "missing-scale": "Multiply every term by each of its scales, on every path through the kernel.",
    "nibble-order": "Unpack the codes in the order that was declared. " + _DECLARE.format("b.packed=high"),
    "transposed-codes": "Both a and b have K as their last axis. " + _DECLARE.format("b.transposed=true"),
    "swizzled-scales": "Read the scales row by row. " + _DECLARE.format("b.scales=128x4"),
    "unswizzled-scales": "Read the scales in the layout that was declared, or leave that option out.",
    "transposed-scales": "Read the scales with K as their last axis. " + _DECLARE.format("b.scales=transposed"),
    "misplaced-scales": "Check the index and the row pitch with which the scales are read, and the recipe's block.",
    "misplaced-codes": "Check the index with which codes are read, and that a repack is undone by the kernel.",
    "inverse-scales": "Multiply by the scales and by tensor_scale, and divide by global_scale. "
    + _DECLARE.format("b.inverse=true"),
    "unsigned-codes": "Read the codes with the sign that was declared. " + _DECLARE.format("b.unsigned=true"),
    "scale-bias": "Decode an E8M0 byte as 2^(byte - 127), and look for any other constant factor.",
    "stored-zero-point": "A value is (code - zero_point) * scale. Check each zero point's index, sign and offset, and "
    "the precision of any sum that it multiplies.",
    "idle-rows": "Mask out the rows beyond each expert's count with a select, and skip experts that have none.",
    "strides": "Pass that tensor's strides to the kernel, call contiguous() first, or raise an error for such a view.",
    "unwritten": "Round the grid up so that it covers every output, and zero any buffer that is added to.",
    "nondeterministic": "Look for a race: a missing barrier, or two writers of one place. If only a first call is "
    "wrong, give the autotuner reset_to_zero for a buffer that is added to.",
    "shared-state": "Allocate the output and any workspace for each call, or clear them first. Key no cache or graph "
    "on an operand's address or shape alone.",
    "other-recipe": "If that is the rule that the layer should have, name it in --a. Otherwise change the layer.",
    "exception": "Fix what raises. If the kernel is not meant for such a shape, declare what it takes with multiple=, "
    "or raise NotImplementedError.",
    "output-form": "Return a @ b.T as one tensor of shape [M, N], dequantized, or write it into out.",
}
