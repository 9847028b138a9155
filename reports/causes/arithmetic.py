"""Faults in what a quantizer or a decoder computes."""

from .entries import CauseEntry, CauseGroup

DEFECTS = CauseGroup(
    "Defects in the arithmetic",
    "The reference reproduces the wrong block when it is given the defect, and is valid without it. The backend's "
    "other blocks must bear the defect out.",
    {
        "narrowed-input": CauseEntry(
            "The input is rounded to 16 bits first.",
            "Convert the input straight to float32, without a cast to a narrower type on the way.",
        ),
        "narrowed-scale": CauseEntry(
            "A scale passes through 16 bits.",
            "Convert amax to float32 before any division, and keep every step of the scale in float32.",
        ),
        "narrowed-multiplier": CauseEntry(
            "The multiplier passes through 16 bits.",
            "Compute the multiplier in float32, and keep it so until it has scaled the elements.",
        ),
        "narrowed-error": CauseEntry(
            "Four-over-six compares errors in 16 bits.", "Sum and compare the candidates' errors in float32."
        ),
        "double-rounding": CauseEntry(
            "The scaled element is rounded to 16 bits, and then to a code.",
            "Convert the elements to float32 before scaling them, and round that result straight to a code.",
        ),
        "signed-amax": CauseEntry(
            "An amax is the largest value, not the largest magnitude.", "Take the absolute values before the maximum."
        ),
        "partial-amax": CauseEntry(
            "An amax misses some elements.",
            "Make the maximum cover every element: check the loop's bounds, its mask and the last step of the "
            "reduction.",
        ),
        "large-epsilon": CauseEntry(
            "The floor under amax is so high that it crushes ordinary small blocks.",
            "Lower the floor under amax to 1e-10 or so. It only has to prevent a division by zero.",
        ),
        "zero-tensor": CauseEntry(
            "A tensor of zeros is divided by its zero amax.", "Use a tensor scale of 1 when the tensor's amax is 0."
        ),
        "zero-block": CauseEntry(
            "A block of zeros is divided by its zero scale.",
            "Guard the division: put a floor such as 1e-12 under amax, or give such a block the scale 1.",
        ),
        "scale-underflow": CauseEntry(
            "A tiny block's scale underflows, and its reciprocal is infinite.",
            "Compute the scale in float32, and put a floor such as 1e-12 under amax.",
        ),
        "tensor-scale-overflow": CauseEntry(
            "The tensor's scale overflows for a small amax.",
            "Compute the tensor's scale in float32, and clamp it to the largest finite value.",
        ),
        "reciprocal-flush": CauseEntry(
            "The reciprocal of an amax above 2^126 is flushed to zero.",
            "Divide by amax, or build the kernel without flushing subnormals to zero.",
        ),
        "subnormal-scale": CauseEntry(
            "Subnormal E4M3 scales are flushed or misread.",
            "Convert E4M3 scales with a cast that handles subnormals: bytes 1 to 7 stand for 1 to 7 times 2^-9.",
        ),
        "subnormal-elements": CauseEntry(
            "Elements in the format's subnormal range become zero.",
            "Round small elements to the format's subnormal codes, and not to zero.",
        ),
        "unrounded-scale": CauseEntry(
            "Codes are made with the scale before rounding, not with the stored one.",
            "Round the scale to its stored format first, and scale the elements with that rounded value.",
        ),
        "scale-byte-as-value": CauseEntry(
            "Elements are divided by the exponent byte itself.",
            "Turn the byte into its scale, 2^(byte - 127), before using it.",
        ),
        "byte-0-scale": CauseEntry(
            "Blocks with scale byte 0 are divided by 2^-126, not by 2^-127.",
            "Multiply by 2^127 under scale byte 0, or store byte 1 wherever you divide by 2^-126.",
        ),
        "tie-rule": CauseEntry(
            "Exact ties do not go to the even code.",
            "Round exact ties to the even code, as the hardware's conversion does.",
        ),
        "truncation": CauseEntry(
            "Elements are rounded in one direction, not to nearest.",
            "Round to nearest before the cast. A cast to an integer, or a shift of the mantissa, truncates.",
        ),
        "lost-carry": CauseEntry(
            "A value that rounds up to a power of two loses the carry into its exponent.",
            "Let the mantissa's carry run into the exponent: add the rounding increment before splitting the fields.",
        ),
        "no-saturation": CauseEntry(
            "Values beyond the largest code wrap around, or become NaN or Inf.",
            "Clamp the scaled value to the format's largest magnitude before converting it.",
        ),
        "negative-zero-is-nan": CauseEntry(
            "A negative zero keeps its sign bit in a format where that code is NaN.",
            "Clear the sign bit of a code that has rounded to zero.",
        ),
        "zero-point-rounding": CauseEntry(
            "A zero point is not rounded to nearest.",
            "Round the zero point to nearest before casting it to an integer.",
        ),
        "clipped-range": CauseEntry(
            "A one-signed block's range leaves out zero and its zero point is clamped, so it clips.",
            "Widen the block's range to include zero before computing the scale and the zero point.",
        ),
        "constant-block": CauseEntry(
            "A block of one value has no range, and is divided by that.",
            "Widen the block's range to include zero, and put a floor under the scale.",
        ),
        "grid-search": CauseEntry(
            "A codebook is searched on a coarse grid.",
            "Search the codebook with the scaled value itself, against the midpoints between its entries.",
        ),
    },
)

TENSOR_LEVEL = CauseGroup(
    "The tensor's amax, scale and offset",
    "The stored value is held against the true one, and against what the backend gives for zeros or negated input.",
    {
        "amax-is-scale": CauseEntry(
            "`amax` holds the tensor's scale.",
            "Return the largest magnitude as amax, or return this number as tensor_scale or global_scale.",
        ),
        "stale-amax": CauseEntry(
            "The amax is not reset between calls.",
            "Zero the amax buffer before each call.",
            "Serious. After one large tensor, every later one is quantized with too coarse a scale.",
        ),
        "narrowed-amax": CauseEntry("The amax is rounded to 16 bits.", "Keep the tensor's amax in float32."),
        "shared-amax": CauseEntry(
            "Every row or expert is given the amax of the whole tensor.", "Compute an amax for each row or expert."
        ),
        "offset": CauseEntry(
            "A nested codebook's offset is not the mean of its scales.",
            "Take the offset as the mean of all the blocks' amaxes.",
        ),
        "offset-overflow": CauseEntry(
            "The sum behind a nested codebook's offset overflows.",
            "Sum the blocks' amaxes in float64, or divide each by their number first.",
        ),
    },
)

PATTERNS = CauseGroup(
    "Patterns",
    "Most of the wrong blocks, and at least eight, differ from the reference's in one way.",
    {
        "scale-factor": CauseEntry(
            "The scales are a constant multiple of the right ones.",
            "Look for a wrong constant in the scale, such as another format's largest value or an exponent that is "
            "off.",
        ),
        "scale-cap": CauseEntry(
            "The scales stop at some largest value.", "Remove the upper clamp on the scale or on amax."
        ),
        "added-epsilon": CauseEntry(
            "An epsilon is added to amax, where it may only be a floor.",
            "Use max(amax, epsilon) in place of amax + epsilon.",
        ),
        "not-a-power-of-two": CauseEntry(
            "Scales that should be powers of two are not.",
            "Round every scale to a power of two last, after any floor.",
            "Serious once the scales are packed as exponent bytes: the mantissa corrupts the neighbouring scales.",
        ),
        "exponent-overflow": CauseEntry(
            "An amax near the largest value overflows on the way to its exponent.",
            "Round amax in float32, and clamp the exponent before making the scale of it.",
        ),
        "exponent-wrap": CauseEntry(
            "A tiny block's exponent wraps around to a huge scale. One such block is enough.",
            "Clamp the biased exponent to 0 or more before casting it to a byte.",
        ),
        "zeroed-scales": CauseEntry(
            "Scales are zero where they should not be.",
            "Check that the scale is stored for every block, and is not cast to a type that cannot hold it.",
        ),
        "sign": CauseEntry(
            "The magnitudes are right and the signs are not.",
            "Carry each element's sign through to its code and back: check the sign bit's place.",
        ),
        "early-saturation": CauseEntry(
            "Codes stop below the format's largest.",
            "Clamp to the format's largest value, or name the smaller one in the recipe with bound=.",
        ),
        "early-overflow": CauseEntry(
            "Values from some size up, which the format still holds, get its largest code.",
            "Saturate only beyond the format's largest value. The top exponent holds ordinary values too.",
        ),
        "crushed-blocks": CauseEntry(
            "Some small blocks get a far larger scale than others as small, so it is no floor.",
            "Use one floor for all blocks, and apply it in float32.",
        ),
        "floored-divisor": CauseEntry(
            "Small blocks are divided by a floor that the stored scale lacks, and so decode too small.",
            "Store the same floored scale that the elements are divided by.",
        ),
        "zeroed": CauseEntry(
            "Codes are zero where they should not be.",
            "Look for a mask, a threshold or an early return that leaves these elements out.",
        ),
        "stray-bits": CauseEntry(
            "Codes or scale bytes hold the right bits and others besides.",
            "Mask each field to its width, and clear the byte before ORing into it.",
            "Serious wherever the extra bits are read: they corrupt this value or its neighbour.",
        ),
    },
)

DECODERS = CauseGroup(
    "Decoders",
    "A decoder with that defect gives the same wrong values. Decoders also get the causes of layout, and `sign`, "
    "`scale-factor`, `scale-byte-as-value` and `subnormal-scale`.",
    {
        "decode-e8m0": CauseEntry(
            "Scale byte 0 is read as 0.0, and byte 255 as Inf.",
            "Treat the two ends apart: scale byte 0 is 2^-127, and byte 255 is NaN.",
        ),
        "missing-scale": CauseEntry(
            "A block's or the tensor's scale is left out.",
            "Multiply each code by its block's scale, and by the tensor's where there is one.",
        ),
        "decode-table": CauseEntry(
            "Some codes are given other values than the format's.",
            "Correct the decoder's table, starting with the code that the finding names.",
        ),
        "decode-by-row": CauseEntry(
            "A codebook's scales are looked up as if every row held whole blocks.",
            "Find an element's scale from its index in the flattened tensor.",
        ),
        "decode-overflow": CauseEntry(
            "An intermediate product overflows.",
            "Divide amax down to the tensor's scale first, and then multiply the codes.",
        ),
        "decode-narrowed": CauseEntry(
            "Values pass through 16 bits.", "Multiply codes and scales in float32, and return that."
        ),
        "round-trip": CauseEntry(
            "A backend's own output, decoded by itself, is too far from the input.",
            "Run samebits check on the backend, which judges its quantizer and its decoder apart.",
        ),
    },
)
