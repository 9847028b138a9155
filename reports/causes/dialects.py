"""Why two valid backends differ. What to change follows from the knob, unless an entry says it."""

from .entries import CauseEntry, CauseGroup

_NEAR_TIE = "The errors decide between two scales for a block, so a near-tie can go either way."

DIALECTS = CauseGroup(
    "Dialects",
    "The reference reproduces both sides, and turning one of its [knobs](knobs.md) turns one side into the other. "
    "The cause is that knob's name, and the report says what each side does. It is `wrong` only where a choice that "
    "is usually valid fails on the input in hand.",
    {
        "placement": CauseEntry("A fused kernel rounds to 16 bits after other steps than its peer does."),
        "input": CauseEntry("One side keeps subnormal input, and the other reads it as zero."),
        "block-amax": CauseEntry("A NaN becomes its block's amax on one side, and is passed over on the other."),
        "epsilon": CauseEntry("The two put different floors under a block's amax."),
        "epsilon-type": CauseEntry("The floor under amax is applied in another precision."),
        "tensor-scale": CauseEntry(
            "The tensor's scale is computed in another order, or rounded to 16 bits.",
            "Compute the tensor's scale once, in float32, and give that same number to both.",
        ),
        "tensor-guard": CauseEntry(
            "The tensor's scale is guarded in another way against an amax that is zero or tiny."
        ),
        "subnormal-steps": CauseEntry(
            "Subnormal results on the way to a scale are kept on one side, and flushed on the other."
        ),
        "scale-order": CauseEntry("A block's scale is computed in another order of operations."),
        "four-scale": CauseEntry("Four-over-six derives the scale of its second candidate in another way."),
        "scale-floor": CauseEntry("The two have different smallest scales."),
        "scale-type": CauseEntry("The scale is computed or stored in another precision."),
        "scale-rounding": CauseEntry(
            "The scale is rounded to E4M3 in another way. Any rule for ties is valid, and truncation is not."
        ),
        "scale-overflow": CauseEntry("A scale beyond 448 does not saturate, as it must."),
        "zero-scale": CauseEntry("A block of zeros, or one whose scale underflows, gets another scale."),
        "zero-scale-codes": CauseEntry("Other codes are written under a scale of zero."),
        "code-scale": CauseEntry("The codes are made with another scale than the stored one."),
        "element-order": CauseEntry(
            "An element is scaled in another order of operations, such as by a reciprocal in place of a division."
        ),
        "exponent-method": CauseEntry(
            "A power-of-two scale comes from float bits on one side, and from a quotient or a logarithm on the other."
        ),
        "exponent-rule": CauseEntry("The exponent of a power-of-two scale is not rounded as the recipe's rule says."),
        "exponent-underflow": CauseEntry(
            "An exponent below that of the smallest E8M0 scale does not stop at byte 0, as it must."
        ),
        "even-threshold": CauseEntry("Under `rule=even`, amax rounds up from another mantissa on."),
        "largest-multiplier": CauseEntry(
            "A tiny block's multiplier overflows, and the two put different values in its place."
        ),
        "byte-0-multiplier": CauseEntry(
            "Under the smallest E8M0 scale, the elements are multiplied by different numbers."
        ),
        "stored-amax": CauseEntry("A codebook's stored scale has the floor of its divisor on one side only."),
        "short-block": CauseEntry("One side treats a short last block differently from the others."),
        "search": CauseEntry("A codebook's nearest entry is found in another way, so that ties go elsewhere."),
        "mean": CauseEntry(
            "The offset of a nested codebook is summed in another way.",
            "Compute the offset in float64, or compute it once and give it to both.",
        ),
        "range": CauseEntry("One side widens a block's range to include zero, and the other does not."),
        "range-type": CauseEntry("A block's range is computed in another precision."),
        "zero-point": CauseEntry("The zero point is computed in another order of operations."),
        "shift": CauseEntry("The zero point is added before rounding on one side, and after it on the other."),
        "saturation": CauseEntry(
            "Codes saturate at different ends: the format's, the recipe's bound, or short of float32's largest value."
        ),
        "multiplier-type": CauseEntry("The multiplier that scales the elements has another precision."),
        "scaled-type": CauseEntry("An element has another precision between its scaling and its rounding."),
        "rounding": CauseEntry("An exact tie is rounded in another direction."),
        "overflow": CauseEntry("An element beyond the largest code is treated differently."),
        "negative-zero": CauseEntry("A zero code keeps the input's sign on one side only."),
        "reconstruction": CauseEntry(
            "Four-over-six decodes a candidate in another order when it measures the error.", background=_NEAR_TIE
        ),
        "summation": CauseEntry("Four-over-six adds a block's errors in another order.", background=_NEAR_TIE),
        "fused": CauseEntry(
            "One side adds squared errors with fused multiply-adds, and the other rounds each square first.",
            background=_NEAR_TIE,
        ),
        "row-summation": CauseEntry(
            "Four-over-six adds the rows of a 2-D block in another order.", background=_NEAR_TIE
        ),
        "error-type": CauseEntry("The errors of the four-over-six candidates are compared in another precision."),
        "selection": CauseEntry("Another four-over-six candidate is taken. That is valid only at a tie."),
        "non-finite": CauseEntry(
            "NaN and Inf in the input turn into different things. No standard rules on this.",
            "Keep NaN and Inf out of the input, or give their blocks the same scale and codes on both sides.",
        ),
        "nan-code": CauseEntry("0/0 becomes another code, in a format that has no NaN."),
        "amax-floor": CauseEntry(
            "One side reports a floored amax for the tensor.",
            "Report the tensor's amax before any floor is put under it.",
        ),
        "last-bits": CauseEntry(
            "Two fused kernels' exp, roots or sums differ within float32's error.",
            "Use the same exp, root and order of summation on both sides. In practice that means one kernel for both.",
        ),
        "decode-order": CauseEntry(
            "Two valid decoders round their products differently.",
            "Multiply each code by its block's scale first, and then by the tensor's, in float32 on both sides.",
        ),
    },
)
