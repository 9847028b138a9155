"""Names under which transformers does not find a model's layers, although the audit can tell what they mean."""

import re
from collections.abc import Iterator

from ....reports.model import Verdict
from ..checkpoint import Checkpoint
from ..files.names import is_of_the_language_model
from ..flaws import Flaw

_FOREIGN = re.compile(r"(?!(model\.)?layers\.)(.*\.)?layers\.\d+\..*|.*\.mlp\.w[123]")
_HALF_RENAMED = re.compile(r".*\.block_sparse_moe\.experts\.\d+\.(gate|up|down)_proj")


def misnamed(checkpoint: Checkpoint) -> Iterator[tuple[str, Flaw]]:
    """In a model like Llama that has no tower. mlx-lm and a model's own code have other names."""
    architecture = checkpoint.folder.architecture
    has_other_names = architecture.has_parts or architecture.is_of_mlx or architecture.setting("auto_map")
    if not architecture.is_like_llama or "_vl" in architecture.model_type or has_other_names:
        return
    # auto-round has the same names, and a loader that reads them.
    may_lose_experts = architecture.model_type == "mixtral" and checkpoint.reader.name == "compressed-tensors"
    for name in checkpoint.modules:
        if _FOREIGN.fullmatch(name) and is_of_the_language_model(name) and not architecture.is_draft(name):
            text = f"a model of the type {architecture.model_type} has no module of this name, so loaders pass over it"
            yield name, Flaw("missing-tensor", text)
        elif may_lose_experts and _HALF_RENAMED.fullmatch(name):
            text = "vLLM reads it, but transformers looks for w1, w2 and w3, and fills the experts with random values"
            yield name, Flaw("unread-by-transformers", text, Verdict.WARNING)
