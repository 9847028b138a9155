"""The catalogue of cause ids. Users write them in known differences, so none is ever renamed or removed.

docs/causes.md is made from this, and a test holds every id that the code can give against it.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CauseGroup:
    title: str
    shown_by: str
    """The experiment that must succeed before one of its causes is named."""
    meanings: Mapping[str, str]
    """By id."""


DIALECTS = CauseGroup(
    "Dialects",
    "The reference reproduces both sides, and turning one of its knobs turns one side into the other. Such a cause is "
    "the knob's name. It is `wrong` only where a usually valid choice fails on the input in hand.",
    {
        "placement": "Where a fused kernel rounds its intermediate to 16 bits.",
        "input": "Subnormal input is kept, or read as zero.",
        "block-amax": "A NaN spoils its block's amax, or is passed over.",
        "epsilon": "The floor that is put under a block's amax.",
        "epsilon-type": "The precision in which that floor is applied.",
        "tensor-scale": "The order of operations that gives the tensor's scale.",
        "tensor-guard": "What protects the tensor's scale from an amax that is zero or tiny.",
        "subnormal-steps": "Subnormal intermediate results are kept, or flushed as under fast math.",
        "scale-order": "The order of operations that gives a block's scale.",
        "four-scale": "How four-over-six derives its second candidate.",
        "scale-floor": "The smallest scale that is stored.",
        "scale-type": "The precision in which a scale is computed.",
        "scale-rounding": "How a scale is rounded to E4M3. Any tie rule is valid, and truncation is not.",
        "scale-overflow": "What becomes of a scale beyond 448. It must saturate.",
        "zero-scale": "The scale that a block of zeros gets.",
        "zero-scale-codes": "The codes that are written under a scale of zero.",
        "code-scale": "Which scale the codes are made with.",
        "element-order": "The order of operations that scales an element.",
        "exponent-method": "A power-of-two scale comes from float bits, or from a logarithm.",
        "exponent-rule": "How a power-of-two scale's exponent is rounded. Only the recipe's own rule is valid.",
        "exponent-underflow": "What becomes of an exponent below the smallest E8M0 scale. It must stop at byte 0.",
        "even-threshold": "The mantissa from which `rule=even` rounds amax up.",
        "largest-multiplier": "What replaces a multiplier that overflows.",
        "byte-0-multiplier": "What elements are multiplied by under the smallest E8M0 scale.",
        "stored-amax": "Whether a codebook's stored scale has the floor that its divisor has.",
        "short-block": "Whether a short last block is treated differently.",
        "search": "How a codebook's nearest entry is found, and where ties go.",
        "mean": "How the offset of a nested codebook is summed.",
        "range": "Whether the range of a one-signed block is widened to hold zero.",
        "range-type": "The precision in which a block's range is computed.",
        "zero-point": "The order of operations that gives a zero point.",
        "shift": "Whether the zero point is added before or after rounding.",
        "saturation": "Whether codes saturate at the format's ends, at the bound, or short of float32's largest.",
        "multiplier-type": "The precision of the multiplier.",
        "scaled-type": "The precision of an element after scaling.",
        "rounding": "How an element is rounded to a code.",
        "overflow": "What becomes of an element beyond the largest code.",
        "negative-zero": "Whether a zero code keeps the input's sign.",
        "reconstruction": "How four-over-six decodes a candidate to measure its error.",
        "summation": "The order in which a block's errors are added.",
        "fused": "Whether squared errors are added by fused multiply-add.",
        "row-summation": "The order in which the rows of a 2-D block are added.",
        "error-type": "The precision in which the candidates' errors are compared.",
        "selection": "Which four-over-six candidate is taken. Only at a tie is there a choice.",
        "non-finite": "What NaN and Inf turn into. No standard rules on this.",
        "nan-code": "The code that 0/0 becomes in a format without NaN.",
        "amax-floor": "One side reports a floored amax for the tensor.",
        "last-bits": "Two fused kernels' exp, roots or sums differ within float32's error.",
        "decode-order": "Two valid decoders round their products differently.",
    },
)

DEFECTS = CauseGroup(
    "Defects in the arithmetic",
    "The reference reproduces the wrong block when it is given the defect, and is valid without it. The backend's "
    "other blocks must bear the defect out.",
    {
        "narrowed-input": "The input is rounded to 16 bits first.",
        "narrowed-scale": "A scale passes through 16 bits.",
        "narrowed-multiplier": "The multiplier passes through 16 bits.",
        "narrowed-error": "Four-over-six compares errors in 16 bits.",
        "double-rounding": "The scaled element is rounded to 16 bits, and then to a code.",
        "signed-amax": "An amax is the largest value, not the largest magnitude.",
        "partial-amax": "An amax misses some elements.",
        "large-epsilon": "The floor under amax is so high that it crushes ordinary small blocks.",
        "zero-tensor": "A tensor of zeros is divided by its zero amax.",
        "zero-block": "A block of zeros is divided by its zero scale.",
        "scale-underflow": "A tiny block's scale underflows, and its reciprocal is infinite.",
        "tensor-scale-overflow": "The tensor's scale overflows for a small amax.",
        "reciprocal-flush": "The reciprocal of an amax above 2^126 is flushed to zero.",
        "subnormal-scale": "Subnormal E4M3 scales are flushed or misread.",
        "subnormal-elements": "Elements in the format's subnormal range become zero.",
        "unrounded-scale": "Codes are made with the scale before rounding, not with the stored one.",
        "scale-byte-as-value": "Elements are divided by the exponent byte itself.",
        "byte-0-scale": "Blocks with scale byte 0 are divided by 2^-126, not by 2^-127.",
        "tie-rule": "Exact ties do not go to the even code.",
        "truncation": "Elements are rounded in one direction, not to nearest.",
        "lost-carry": "A value that rounds up to a power of two loses the carry into its exponent.",
        "no-saturation": "Values beyond the largest code wrap around, or become NaN or Inf.",
        "negative-zero-is-nan": "A negative zero keeps its sign bit in a format where that code is NaN.",
        "zero-point-rounding": "A zero point is not rounded to nearest.",
        "clipped-range": "A one-signed block's range leaves out zero and its zero point is clamped, so it clips.",
        "constant-block": "A block of one value has no range, and is divided by that.",
        "grid-search": "A codebook is searched on a coarse grid.",
    },
)

TENSOR_LEVEL = CauseGroup(
    "The tensor's amax, scale and offset",
    "The stored value is held against the true one, and against what the backend gives for zeros or negated input.",
    {
        "amax-is-scale": "`amax` holds the tensor's scale.",
        "stale-amax": "The amax is not reset between calls.",
        "narrowed-amax": "The amax is rounded to 16 bits.",
        "shared-amax": "Every row or expert is given the amax of the whole tensor.",
        "offset": "A nested codebook's offset is not the mean of its scales.",
        "offset-overflow": "The sum behind that mean overflows.",
    },
)

TRANSFORMS = CauseGroup(
    "A fused kernel's transform",
    "The output is valid once the transform is given that fault.",
    {
        "swapped-halves": "Gate and up change places, or are read as alternating columns.",
        "other-activation": "Another function stands in SiLU's place.",
        "coarse-sigmoid": "The sigmoid is far less exact than float32. With very large gates the error goes away.",
        "clamped-gate": "The gate is clamped.",
        "missing-factor": "Up, the weight or the division by sqrt(n) is left out.",
        "misplaced-eps": "RMSNorm's eps is outside the root, on the sum, fixed, or missing.",
        "mean-of-squares": "The mean is taken over the wrong elements or width, or its root is off.",
        "misplaced-weight": "The weight comes before the norm, or has 1 added.",
        "no-transform": "The Hadamard transform is left out.",
        "hadamard-signs": "The signs are ignored, are others, or come after the matrix.",
        "hadamard-order": "The outputs are in another order than Sylvester's.",
        "hadamard-size": "The transform has another length or axis than the blocks.",
        "narrowed-transform": "Every stage of the butterfly is rounded to 16 bits.",
        "early-amax": "An amax is taken before the transform is done.",
        "mixed-placement": "No one placement of the rounding explains the whole output.",
    },
)

NOISE = CauseGroup(
    "Stochastic rounding",
    "A [count](fused.md#stochastic-rounding) is beyond what chance allows, or a second call shows it.",
    {
        "moved-fixed-point": "Values that the format holds exactly are moved.",
        "no-noise": "It rounds to nearest.",
        "few-bit-noise": "The noise has too few bits to be unbiased.",
        "biased-lane": "Elements in one place of every run are biased.",
        "biased-rounding": "Elements of some sign, gap or fraction are biased.",
        "repeated-noise": "Other rows or tiles, or the call's other output, get the same noise.",
        "fixed-seed": "Another seed, or the next call, gets the same noise.",
        "unseeded": "The same seed gives other bits.",
    },
)

LAYOUTS = CauseGroup(
    "Layout",
    "The output is valid once it is rearranged, or under another option of the recipe.",
    {
        "nibble-order": "The two codes of a byte are swapped, or the codes have another packing's order.",
        "transposed-codes": "The codes are transposed.",
        "swizzled-scales": "The scales are swizzled, and were not declared so.",
        "unswizzled-scales": "The scales are row-major, and were declared swizzled.",
        "transposed-scales": "The scales are transposed, against what was declared.",
        "shifted-scales": "Each scale is in its neighbour's place.",
        "misplaced-scales": "The right scales are stored, or read, in an order that no layout has.",
        "misplaced-codes": "The right blocks of codes are stored in an order that no layout has.",
        "local-amax": "Parts of the tensor are quantized with their own amax, and one is stored.",
        "inverse-scales": "The scales encode where they should decode.",
        "unsigned-codes": "Integer codes are counted up from the lowest, or are not, against what was declared.",
        "stored-zero-point": "Zero points are stored, or decoded, with another sign or offset than the codes.",
        "given-scale": "The caller's scale is ignored, or taken from another row, block or expert.",
        "scale-bias": "E8M0 bytes have another bias than 127.",
        "other-recipe": "The output is right for a recipe one option away.",
        "undeclared-form": "The output is valid under other options than were declared. The report gives them all.",
    },
)

SURROUNDINGS = CauseGroup(
    "Surroundings",
    "The same block passes when it is padded, moved, or given other neighbours.",
    {
        "tail": "A last partial tile or block is mishandled.",
        "leading-axes": "An input with one axis, or with more than two, is misread.",
        "shape": "The kernel goes wrong at some shapes only, as when it has another path for a prefill.",
        "index-overflow": "Blocks go wrong from some large index on.",
        "position": "A block's place matters.",
        "neighbours": "Other blocks leak into this one.",
        "non-finite-spreads": "A NaN or Inf damages blocks that share no scale with it.",
        "idle-rows": "What the rows beyond an expert's count hold leaks into its live rows.",
        "expert-offsets": "The split among experts is off.",
        "input-dtype": "16-bit input is misread, or computed in its own precision.",
    },
)

CALLS = CauseGroup(
    "The call",
    "Another way of making the same call gives other bits, or the call has a side effect.",
    {
        "strides": "A strided view is read as if it were contiguous.",
        "storage-offset": "A view that starts inside its storage is misread.",
        "unwritten": "Part of the output is never written.",
        "stale-padding": "Padding that a GEMM reads is never written.",
        "nondeterministic": "The same call gives other bits when it is repeated.",
        "shared-state": "One call's data shows in another's result.",
        "stream": "The kernel does not keep to the current stream.",
        "modifies-input": "The call changes its input.",
    },
)

PATTERNS = CauseGroup(
    "Patterns",
    "Most of the wrong blocks, and at least eight, differ from the reference's in one way.",
    {
        "scale-factor": "The scales are a constant multiple of the right ones.",
        "scale-cap": "The scales stop at some largest value.",
        "added-epsilon": "An epsilon is added to amax, where it may only be a floor.",
        "not-a-power-of-two": "Scales that should be powers of two are not.",
        "exponent-overflow": "An amax near the largest value overflows on the way to its exponent.",
        "exponent-wrap": "A tiny block's exponent wraps around to a huge scale. One such block is enough.",
        "zeroed-scales": "Scales are zero where they should not be.",
        "sign": "The magnitudes are right and the signs are not.",
        "early-saturation": "Codes stop below the format's largest.",
        "early-overflow": "Values from some size up, which the format still holds, get its largest code.",
        "crushed-blocks": "Some small blocks get a far larger scale than others as small, so it is no floor.",
        "floored-divisor": "Small blocks are divided by a floor that the stored scale lacks, and so decode too small.",
        "zeroed": "Codes are zero where they should not be.",
        "stray-bits": "Codes or scale bytes hold the right bits and others besides.",
    },
)

DECODERS = CauseGroup(
    "Decoders",
    "A decoder with that defect gives the same wrong values. Decoders also get the causes of layout, and `sign`, "
    "`scale-factor`, `scale-byte-as-value` and `subnormal-scale`.",
    {
        "decode-e8m0": "Scale byte 0 is read as 0.0, and byte 255 as Inf.",
        "missing-scale": "A block's or the tensor's scale is left out.",
        "decode-table": "Some codes are given other values than the format's.",
        "decode-by-row": "A codebook's scales are looked up as if every row held whole blocks.",
        "decode-overflow": "An intermediate product overflows.",
        "decode-narrowed": "Values pass through 16 bits.",
        "round-trip": "A backend's own output, decoded by itself, is too far from the input.",
    },
)

CHECKPOINTS = CauseGroup(
    "Checkpoints",
    "An [audit](audit.md) reads it from the file, or finds it against the original. Where a repair restores the "
    "original, the cause is one of layout.",
    {
        "non-finite-scale": "A weight's scale is NaN or Inf.",
        "non-finite-weight": "A code, or a tensor that is not quantized, holds NaN or Inf.",
        "negative-scale": "A scale is negative, in a format whose scales are not.",
        "vanished-scale": "A scale is zero under codes that are not.",
        "unusable-global-scale": "NVFP4's global scale is not positive, or it or its reciprocal is not finite.",
        "unusable-input-scale": "The same, of a static scale for inputs, keys or values.",
        "missing-input-scale": "A static scale that the scheme needs, or that the other layers have, is absent.",
        "implausible-scale": "A scale implies values that no model has, as an inverted one does.",
        "low-scales": "No block scale under a global scale comes near 448, so range is wasted.",
        "zeroed-codes": "Codes or scales are zero where the weight is not, as in a file that was not written whole.",
        "zeroed-tensor": "The same, of a tensor that is not quantized.",
        "unequal-global-scales": "Weights that servers fuse into one have different global scales.",
        "missing-tensor": "A tensor, a module, an expert or a layer is absent.",
        "wrong-dtype": "A tensor has another dtype than its format gives it.",
        "wrong-shape": "A tensor's shape does not fit its module's other tensors, the config or the original.",
        "excluded-yet-quantized": "A module is quantized, and the config says that it is not.",
        "targeted-yet-unquantized": "The config says that a module is quantized, and it is not.",
        "ambiguous-exclusion": "vLLM matches ModelOpt's exclusions by substring, and so excludes a quantized module.",
        "partly-quantized-group": "Weights that vLLM fuses into one are not all quantized, or not in one scheme.",
        "index-mismatch": "The index and the shards disagree on where a tensor is.",
        "damaged-state": "A stored codebook, state or order of columns is not what its format needs.",
        "not-understood": "A tensor has no meaning in the checkpoint's format, so its module is not judged.",
        "no-original": "The original has no tensor to hold this one against, or no config.",
        "changed-setting": "A setting of the config differs from the original's.",
        "uncancelled-smoothing": "The factors in a weight's rows or columns are not those that other tensors cancel.",
        "uncancelled-rotation": "A rotation that the config declares is applied to a signal, and not taken back.",
        "running-rotation": "The config declares a rotation that vLLM applies as it runs, and transformers ignores.",
        "magnified-error": "A smoothing or a rotation cancels, and leaves most of the weight too small for its scales.",
        "unusable-config": "The quantization config asks for what loaders cannot compute from these tensors.",
        "norm-offset": "A norm's weight is the original's plus or minus 1.",
        "permuted-rows": "The rows are in another loader's order, such as llama.cpp's for q and k.",
        "damaged-blocks": "Some blocks do not fit the original, while the others do.",
        "constant-factor": "The weight is a constant multiple of the original.",
        "wrong-scales": "The scales lose the weight: they do not fit its codes, or they clip or crush it.",
        "swapped-modules": "The weight is another module's.",
        "unexplained-distance": "The tensor does not match its original, and no method and no repair explains how.",
    },
)

UNEXPLAINED = CauseGroup(
    "Unexplained",
    "No experiment succeeded, so the id names the rule that was broken.",
    {
        "unexplained": "Both sides are valid, and no dialect reproduces both.",
        "undiagnosed": "The output is wrong, and its cause has not been looked for yet, as in an interrupted run.",
        "unexplained-amax": "The tensor's amax is not exact.",
        "unexplained-tensor-scale": "The tensor's scale is not what the recipe gives.",
        "unexplained-zero-point": "A zero point does not put the block's range onto the codes.",
        "unexplained-value": "A fake quantizer's value is no code times a valid scale.",
        "unexplained-scale": "A scale is not what the recipe's rule gives.",
        "unexplained-selection": "The four-over-six candidate with the larger error was chosen.",
        "unexplained-nearest": "A code is not the nearest one under the stored scale.",
        "unexplained-neighbour": "A stochastic code is not one of the value's two neighbours.",
        "unexplained-tie": "An exact tie did not go to the even code.",
        "unexplained-saturation": "A value beyond the largest code did not saturate.",
        "unexplained-not-finite": "Finite input gave NaN or Inf.",
        "unexplained-no-such-code": "A code has more bits than the element format.",
        "unexplained-decode": "A decoded value is not its code times its scale.",
    },
)

FAILURES = CauseGroup(
    "Errors",
    "The call gave no output. In a call variation its name is appended, as in `crash-on-misaligned`.",
    {
        "exception": "It raised an exception.",
        "output-form": "Its output has the wrong keys, dtype or shape.",
        "out-of-memory": "It ran out of memory.",
        "crash": "Its process ended, or CUDA broke for that process.",
        "hang": "It gave no answer in time.",
    },
)

CAUSE_GROUPS = (
    DIALECTS,
    DEFECTS,
    TENSOR_LEVEL,
    TRANSFORMS,
    NOISE,
    LAYOUTS,
    SURROUNDINGS,
    CALLS,
    PATTERNS,
    DECODERS,
    CHECKPOINTS,
    UNEXPLAINED,
    FAILURES,
)
CAUSES = {cause: meaning for group in CAUSE_GROUPS for cause, meaning in group.meanings.items()}


def under_variation(cause: str, variation: str | None) -> str:
    """The id of a failure that shows in a call variation."""
    return f"{cause}-on-{variation}" if variation else cause
