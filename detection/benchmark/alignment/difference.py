"""How far a tensor is from its reference."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Difference:
    absolute: float = 0.0  # the largest difference
    relative: float = 0.0  # the norm of the differences over the norm of the reference

    @classmethod
    def between(cls, actual: Tensor, reference: Tensor, floor: float = 0.0) -> "Difference":
        """A reference is taken to have a root mean square of at least `floor`."""
        if actual.shape != reference.shape or not actual.isfinite().all():
            return cls(math.inf, math.inf)
        reference = reference.detach().cpu().double()
        difference = actual.detach().cpu().double() - reference
        scale = max(float(reference.norm()), floor * reference.numel() ** 0.5, 1e-30)
        relative = float(difference.norm()) / scale
        return (
            cls(math.inf, math.inf)
            if math.isnan(relative)
            else cls(float(difference.abs().max()), relative)
        )

    def worst(self, other: "Difference") -> "Difference":
        return Difference(max(self.absolute, other.absolute), max(self.relative, other.relative))
