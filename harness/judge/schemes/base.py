"""What the judge asks of a scheme. Answers are columns, with one row per block."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import allowances
from ..evidence import Evidence
from ..rules import Rule, is_power_of_two


class Rules(ABC):
    tidy_padding: tuple[int, ...] = ()
    """Besides zero, the scale bytes that padding may hold: those that a block of zeros might get."""
    has_tie_rule = True

    @abstractmethod
    def scale_is_valid(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        """Whether each stored scale is what the recipe's rule gives. A screen brings its own `block_amax`."""

    def scale_faults(self, evidence: Evidence, block_amax: Tensor) -> Tensor:
        """The `Rule` that each block's scale, or its zero point, breaks, or 0."""
        return (~self.scale_is_valid(evidence, block_amax)).view(torch.uint8) * Rule.SCALE

    def offset(self, evidence: Evidence) -> Tensor | float:
        """The size of what a kernel may add to a scaled element before rounding it, which costs precision too."""
        return 0.0

    def inner_bound(self, evidence: Evidence) -> float | None:
        """A magnitude within the format's ends at which codes may saturate too."""
        return None

    def ties_are_exact(self, evidence: Evidence) -> Tensor:
        """Where float32 arithmetic makes no error, so that no slack is given and a tie must go to the even code."""
        return is_power_of_two(evidence.scale_values) & is_power_of_two(evidence.units) & self.has_tie_rule

    def slack(self, evidence: Evidence) -> float:
        """How near, relatively, an element must be to a rounding boundary for the code on either side to pass."""
        return evidence.leeway(allowances.ROUNDING)

    def choice_is_valid(self, evidence: Evidence) -> Tensor | None:
        """Whether the better of several valid scales was chosen. None if the recipe has no such choice."""
        return None

    def excused(self, evidence: Evidence) -> Tensor | bool:
        """The blocks for which any finite output passes."""
        return False

    def undefined(self, evidence: Evidence) -> Tensor:
        """The blocks for which any output passes."""
        return torch.zeros_like(evidence.blocks.short)

    def other_readings(self, evidence: Evidence, wrong: Tensor) -> Iterator[Evidence]:
        """The same output under what else the backend may have used out of sight. A block needs to pass under one."""
        return iter(())
