"""Settings with which no model was trained or can be built, whatever its weights are."""

from collections.abc import Iterator

from ..files.architecture import Architecture
from ..flaws import Flaw, setting_named

_LARGEST_EPS = 1e-2
_LEAST_THETA = 1000


def implausible_settings(architecture: Architecture) -> Iterator[tuple[str, Flaw]]:
    for key in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"):
        if isinstance(eps := architecture.setting(key), int | float) and not 0 <= eps <= _LARGEST_EPS:
            text = f"it is {eps:g}, where models have 1e-5 or so; with it their norms do not normalize"
            yield setting_named(key), Flaw("implausible-setting", text)
    rope = architecture.setting("rope_parameters")
    theta = (rope.get("rope_theta") if isinstance(rope, dict) else None) or architecture.setting("rope_theta")
    if architecture.is_like_llama and isinstance(theta, int | float) and theta < _LEAST_THETA:
        text = f"it is {theta:g}, where language models have 10,000 or more; with it distant positions look alike"
        yield setting_named("rope_theta"), Flaw("implausible-setting", text)


def unusable_settings(architecture: Architecture) -> Iterator[tuple[str, Flaw]]:
    """With or without the original."""
    padding, tokens = architecture.size("pad_token_id"), architecture.size("vocab_size")
    if architecture.is_like_llama and not architecture.is_of_mlx and 0 < tokens <= padding:
        text = f"it is {padding:,}, and the embedding has only {tokens:,} rows, so transformers stops"
        yield setting_named("pad_token_id"), Flaw("implausible-setting", text)
