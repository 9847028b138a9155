"""What an audit finds."""

from .entries import CauseEntry, CauseGroup

_OTHER_WEIGHTS = "Serious. The module computes with other weights than it should, which can garble the model's output."
_REFUSED = "Serious. Loaders refuse the checkpoint, or misread it."
_NAN = "Serious. The model's output becomes NaN."

OF_A_WARNING = "Perhaps none. Sound checkpoints have this too, or it is a guess from a name, so check it yourself."

MISPLACED = CauseEntry(
    "The values are all there, and are not stored as the format has them.",
    "The values are all there. Fix the step that packs or converts the tensor, and export it again.",
    _OTHER_WEIGHTS,
)
"""For the causes of layout, when an audit finds one."""

CHECKPOINTS = CauseGroup(
    "Checkpoints",
    "An [audit](audit.md) reads it from the file, or finds it against the original. Where a repair restores the "
    "original, or a mark of trained weights, the cause is one of layout.",
    {
        "non-finite-scale": CauseEntry(
            "A weight's scale is NaN or Inf.",
            "Check the original weight for NaN, Inf or blocks of zeros. Quantize the model again, or download it "
            "again if the damage is in your copy alone.",
            _NAN,
        ),
        "non-finite-weight": CauseEntry(
            "A code, or a tensor that is not quantized, holds NaN or Inf.",
            "Check the original tensor for NaN or Inf. Quantize the model again, or download it again if the damage "
            "is in your copy alone.",
            _NAN,
        ),
        "negative-scale": CauseEntry(
            "A scale is negative, in a format whose scales are not.",
            "Take amax of the absolute values. Quantize the model again, or download it again if the damage is in "
            "your copy alone.",
            "Serious. Kernels negate those blocks, or ignore the sign and disagree with each other.",
        ),
        "vanished-scale": CauseEntry(
            "A scale is zero under codes that are not.",
            "Store the scales in a dtype that holds them, and quantize again.",
            "Serious. Those blocks decode to zeros.",
        ),
        "unusable-global-scale": CauseEntry(
            "NVFP4's global scale is not positive, or it or its reciprocal is not finite.",
            "Guard the global scale against an amax of zero, and quantize again.",
            "Serious. The whole weight decodes to zeros, Inf or NaN.",
        ),
        "unusable-input-scale": CauseEntry(
            "A static scale for inputs, keys or values is not positive, or cannot be inverted.",
            "Calibrate again, with data that reaches this module. An expert that gets no token gets no scale.",
            "Serious. The module's input becomes zeros, Inf or NaN.",
        ),
        "missing-input-scale": CauseEntry(
            "A static scale that the scheme needs, or that the other layers have, is absent.",
            "Calibrate again, with data that reaches this module, or declare dynamic input scales in the config.",
            "Serious. Loaders refuse the module, or run it with a scale that was never set.",
        ),
        "implausible-scale": CauseEntry(
            "A scale implies values that no model has, as an inverted one does.",
            "Check whether the scale was stored as its reciprocal, or was never calibrated.",
            "Serious. The module's values are off by orders of magnitude.",
        ),
        "implausible-codes": CauseEntry(
            "The codes are spread as evenly as random bytes, which rounding a weight does not give.",
            "Check that the export writes the codes, and not a buffer that was never filled. Quantize the model again, "
            "or download it again if the damage is in your copy alone.",
            _OTHER_WEIGHTS,
        ),
        "shifted-mean": CauseEntry(
            "A weight's values lean to one sign, where training favours neither.",
            "Check that codes are rounded to nearest, that they keep their signs, and that zero points are saved as "
            "the format has them.",
            _OTHER_WEIGHTS,
        ),
        "shifted-codes": CauseEntry(
            "The codes lie a column or two from where they belong.",
            "Check the offset at which the export or the converter reads and writes the codes.",
            _OTHER_WEIGHTS,
        ),
        "low-scales": CauseEntry(
            "No block scale under a global scale comes near 448, so range is wasted.",
            "Compute the global scale from this weight's own amax, unless it has to share one with others.",
            "Slight. Small blocks lose precision that they could have had.",
        ),
        "zeroed-codes": CauseEntry(
            "Codes or scales are zero where the weight is not, as in a file that was not written whole.",
            "Check that the file was written or downloaded to its end. Quantize the model again, or download it "
            "again if the damage is in your copy alone.",
            "Serious. That part of the weight is lost.",
        ),
        "zeroed-tensor": CauseEntry(
            "A tensor that is not quantized is zero, in whole or in a long run.",
            "Copy the tensor from the original, or download the file again.",
            "Serious. The model has lost that tensor's values.",
        ),
        "unequal-global-scales": CauseEntry(
            "Weights that servers fuse into one have different global scales.",
            "Quantize weights that are fused, such as q, k and v, with one global scale.",
            "It depends on the server. One that fuses these weights keeps one scale, and misreads the others.",
        ),
        "missing-tensor": CauseEntry(
            "A tensor, a module, an expert or a layer is absent.",
            "Check that config.json describes these files, and that they were saved and downloaded whole. "
            "If the tensor is left out on purpose, add --allow missing-tensor.",
            "Serious. Loaders refuse the checkpoint, or fill the gap with random values.",
        ),
        "wrong-dtype": CauseEntry(
            "A tensor has another dtype than its format gives it.",
            "Check that config.json names the right scheme. If it does, the tensor was cast, as with a whole model.",
            _REFUSED,
        ),
        "wrong-shape": CauseEntry(
            "A tensor's shape does not fit its module's other tensors, the config or the original.",
            "Check that config.json belongs to these files, and that its group size and sizes are those that were "
            "used.",
            _REFUSED,
        ),
        "excluded-yet-quantized": CauseEntry(
            "A module is quantized, and the config says that it is not.",
            "Take the module off the config's list of exclusions, or store it unquantized.",
            _REFUSED,
        ),
        "targeted-yet-unquantized": CauseEntry(
            "The config says that a module is quantized, and it is not.",
            "Add the module to the config's list of exclusions, under its whole name, or quantize it.",
            _REFUSED,
        ),
        "unread-by-transformers": CauseEntry(
            "The files or the config have a name for a module that vLLM reads and transformers 5 does not.",
            "Serve it with vLLM. For transformers, rename the tensors, or add the new names to the config's lists.",
            "None in vLLM. transformers 5 fills those modules with random values, which ruins the model.",
        ),
        "ambiguous-exclusion": CauseEntry(
            "vLLM matches ModelOpt's exclusions by substring, and so excludes a quantized module.",
            "Write the exclusion so that it is part of no quantized module's name.",
            "Serious in vLLM, which loads the module as if it were not quantized.",
        ),
        "partly-quantized-group": CauseEntry(
            "Weights that vLLM fuses into one are not all quantized, or not in one scheme.",
            "Quantize all the weights of the group in one scheme, or exclude them all.",
            "Serious in vLLM, which refuses the checkpoint.",
        ),
        "index-mismatch": CauseEntry(
            "The index and the shards disagree on where a tensor is.",
            "Write the index again from the shards, or delete it if there is only one file.",
            _REFUSED,
        ),
        "damaged-state": CauseEntry(
            "A stored codebook, state or order of columns is not what its format needs.",
            "Quantize the model again, or download it again if the damage is in your copy alone.",
            _OTHER_WEIGHTS,
        ),
        "not-understood": CauseEntry(
            "A tensor has no meaning in the checkpoint's format, so its module is not judged.",
            "Find out what wrote that tensor. If loaders ignore it, remove it or add --allow not-understood.",
            "Not known. The module was not judged, so the audit cannot pass it.",
        ),
        "no-original": CauseEntry(
            "The original has no tensor to hold this one against, or no config.",
            "Give the whole original, with its config.json. If the tensor is new on purpose, add --allow no-original.",
            "Not known. Nothing shows that this part is right.",
        ),
        "changed-setting": CauseEntry(
            "A setting of the config differs from the original's.",
            "Restore the original's value. If the change is meant, add --allow changed-setting.",
            "Serious unless it is meant. The model computes something else than the original, whatever its weights "
            "are.",
        ),
        "changed-tokenizer": CauseEntry(
            "The tokenizer gives a text other tokens than the original's does.",
            "Copy the original's tokenizer files, or convert the model again from a folder that has them.",
            "Serious unless it is meant. The model reads and writes other tokens than it was trained on.",
        ),
        "implausible-setting": CauseEntry(
            "A setting of the config has a value with which no model is trained.",
            "Restore the value that the original's config.json has.",
            "Serious. The model computes something else than it was trained to, whatever its weights are.",
        ),
        "uncancelled-smoothing": CauseEntry(
            "The factors in a weight's rows or columns are not those that other tensors cancel.",
            "Give the smoothing tool the right mapping for this architecture, and save the norms that it has changed.",
            _OTHER_WEIGHTS,
        ),
        "uncancelled-rotation": CauseEntry(
            "A rotation that the config declares is applied to a signal, and not taken back.",
            "Apply the rotation to every weight that writes or reads that signal, and quantize again.",
            _OTHER_WEIGHTS,
        ),
        "running-rotation": CauseEntry(
            "The config declares a rotation that vLLM applies as it runs, and transformers ignores.",
            "Serve the model with vLLM, or fold the rotation into the weights.",
            "It depends on the loader. The model is right in vLLM, and garbled in transformers.",
        ),
        "magnified-error": CauseEntry(
            "A smoothing or a rotation cancels, and leaves most of the weight too small for its scales.",
            "Smooth less strongly, or limit the factors, and quantize again.",
            "Serious. Most of the weight is lost to rounding.",
        ),
        "unusable-config": CauseEntry(
            "The quantization config asks for what loaders cannot compute from these tensors.",
            "Correct quantization_config, so that it describes the tensors that are stored.",
            _REFUSED,
        ),
        "norm-offset": CauseEntry(
            "A norm's weight is the original's plus or minus 1.",
            "Store the norm's weight as the original has it. Some architectures add 1 to it as they run.",
            _OTHER_WEIGHTS,
        ),
        "permuted-rows": CauseEntry(
            "The rows are in another loader's order, such as llama.cpp's for q and k.",
            "Undo the other loader's permutation of the rows, and export again.",
            _OTHER_WEIGHTS,
        ),
        "damaged-blocks": CauseEntry(
            "Some blocks do not fit the original, while the others do.",
            "Quantize the model again, or download it again if the damage is in your copy alone.",
            "Serious. Those blocks no longer hold the original's values.",
        ),
        "constant-factor": CauseEntry(
            "The weight is a constant multiple of the original.",
            "Look for a global scale that is missing, applied twice or taken from another weight.",
            _OTHER_WEIGHTS,
        ),
        "wrong-scales": CauseEntry(
            "The scales lose the weight: they do not fit its codes, or they clip or crush it.",
            "Check that the scales are saved with the codes that were made under them, and that they do not clip.",
            _OTHER_WEIGHTS,
        ),
        "swapped-modules": CauseEntry(
            "The weight is another module's.", "Check how the export maps names to layers and experts.", _OTHER_WEIGHTS
        ),
        "unexplained-distance": CauseEntry(
            "The tensor does not match its original, and no method and no repair explains how.",
            "Check that this is the right original. If the model was trained after the original was saved, --allow "
            "unexplained-distance accepts that.",
            "Serious, unless the model was trained further. The tensor is not what quantizing the original gives.",
        ),
    },
)
