"""Faults of fused and stochastic kernels."""

from .entries import CauseEntry, CauseGroup

_ERRORS_ADD_UP = (
    "Serious for training. The error of one call looks normal, but errors add up over many steps, where they should "
    "cancel."
)

TRANSFORMS = CauseGroup(
    "A fused kernel's transform",
    "The output is valid once the transform is given that fault.",
    {
        "swapped-halves": CauseEntry(
            "Gate and up change places, or are read as alternating columns.",
            "Take the gate from the first half of each row, and up from the second.",
        ),
        "other-activation": CauseEntry(
            "Another function stands in SiLU's place.", "Compute gate * sigmoid(gate) * up."
        ),
        "coarse-sigmoid": CauseEntry(
            "The sigmoid is far less exact than float32. With very large gates the error goes away.",
            "Compute the sigmoid as 1 / (1 + exp(-gate)) in float32, and not with an approximate tanh.",
        ),
        "clamped-gate": CauseEntry(
            "The gate is clamped.",
            "Remove the clamp. If your model has one, the recipe before=silu-mul does not describe this kernel.",
        ),
        "missing-factor": CauseEntry(
            "Up, the weight or the division by sqrt(n) is left out.",
            "Apply the factor that the finding names, before the amax is taken.",
        ),
        "misplaced-eps": CauseEntry(
            "RMSNorm's eps is outside the root, on the sum, fixed, or missing.",
            "Compute rsqrt(mean(x^2) + eps), with the eps that the caller gives.",
        ),
        "mean-of-squares": CauseEntry(
            "The mean is taken over the wrong elements or width, or its root is off.",
            "Sum the squares of the whole row in float32, and divide by the row's true width.",
        ),
        "misplaced-weight": CauseEntry(
            "The weight comes before the norm, or has 1 added.",
            "Normalise first, and then multiply by the weight as it is given.",
        ),
        "no-transform": CauseEntry(
            "The Hadamard transform is left out.",
            "Apply the Hadamard transform before quantizing, or take before=hadamard out of the recipe.",
        ),
        "hadamard-signs": CauseEntry(
            "The signs are ignored, are others, or come after the matrix.",
            "Multiply each run by the given signs, and then by the Hadamard matrix.",
        ),
        "hadamard-order": CauseEntry(
            "The outputs are in another order than Sylvester's.",
            "Write the outputs in Sylvester's order, which a plain in-place butterfly gives.",
        ),
        "hadamard-size": CauseEntry(
            "The transform has another length or axis than the blocks.",
            "Transform runs of the block's length, along the block's axis.",
        ),
        "narrowed-transform": CauseEntry(
            "Every stage of the butterfly is rounded to 16 bits.", "Keep the butterfly's sums in float32."
        ),
        "early-amax": CauseEntry(
            "An amax is taken before the transform is done.",
            "Take the amax of the very values that are quantized, after the whole transform.",
        ),
        "mixed-placement": CauseEntry(
            "Parts of the output round to 16 bits after different steps.",
            "Compute the transform once, and take both the scales and the codes from that result.",
        ),
    },
)

NOISE = CauseGroup(
    "Stochastic rounding",
    "A [count](fused.md#stochastic-rounding) is beyond what chance allows, or a second call shows it.",
    {
        "moved-fixed-point": CauseEntry(
            "Values that the format holds exactly are moved.",
            "Draw noise from 0 up to, and not including, one step, and then round toward zero.",
            _ERRORS_ADD_UP,
        ),
        "no-noise": CauseEntry(
            "It rounds to nearest.",
            "Add the noise before rounding, or take rounding=stochastic out of the recipe.",
            _ERRORS_ADD_UP,
        ),
        "few-bit-noise": CauseEntry(
            "The noise has too few bits to be unbiased.",
            "Draw at least 8 random bits for each element.",
            _ERRORS_ADD_UP,
        ),
        "biased-lane": CauseEntry(
            "Elements in one place of every run are biased.",
            "Give the elements in that place random bits of their own: check how a random word is split among them.",
            _ERRORS_ADD_UP,
        ),
        "biased-rounding": CauseEntry(
            "Elements of some sign, gap or fraction are biased.",
            "Round away from zero with a probability equal to how far the value lies into its own gap.",
            _ERRORS_ADD_UP,
        ),
        "repeated-noise": CauseEntry(
            "Other rows or tiles, or the call's other output, get the same noise.",
            "Seed the noise with each element's index in the whole tensor, and give each output a stream of its own.",
            _ERRORS_ADD_UP,
        ),
        "fixed-seed": CauseEntry(
            "Another seed, or the next call, gets the same noise.",
            "Feed the caller's seed to the generator, and advance its offset on every call.",
            _ERRORS_ADD_UP,
        ),
        "unseeded": CauseEntry(
            "The same seed gives other bits.",
            "Draw all noise from the given seed, or from torch's generator.",
            "None for accuracy, but no run can be repeated.",
        ),
    },
)
