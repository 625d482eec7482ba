"""Scaled-YOLOv4 keeps a network as one numbered list, `model.N`. This says which N is what."""

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Numbering:
    """The layer numbers of a network. Stages count from 0, and so do levels, from the finest.

    The list is: the stem; two layers a stage; SPP; five layers a top-down step; the finest
    level's 3x3 head conv block; four layers a bottom-up step, its head conv block last; the 1x1
    heads.
    """

    stages: int
    levels: int

    @classmethod
    def of(cls, names: Collection[str]) -> "Numbering | None":
        """Infers the numbering from the tensor names of SPP and the heads, or returns None."""

        def layer_with(pattern: str) -> int:
            matches = (re.match(rf"model\.([0-9]{{1,3}})\.({pattern})", name) for name in names)
            return min((int(match[1]) for match in matches if match), default=0)

        spp, heads = layer_with(r"cv[67]\.conv\."), layer_with(r"m\.[0-9]\.(weight|bias)$")
        guess = cls((spp - 1) // 2, (heads - spp - 2) // 9 + 1)
        is_possible = 1 <= guess.levels <= guess.stages - 2 <= 5
        return guess if is_possible and (guess.spp, guess.heads) == (spp, heads) else None

    def down(self, stage: int) -> int:
        """Returns the stage's downsampling layer. The stage's block follows it."""
        return 1 + 2 * stage

    @property
    def spp(self) -> int:
        return self.down(self.stages)

    def top_down(self, level: int) -> int:
        """Returns the first of: 1x1 conv block, upsampling, lateral conv block, concat, block."""
        return self.spp + 1 + 5 * (self.levels - 2 - level)

    def widen(self, level: int) -> int:
        """Returns the level's 3x3 head conv block, after: stride-2 conv block, concat, block."""
        return self.top_down(0) + 5 + 4 * level

    @property
    def heads(self) -> int:
        return self.widen(self.levels - 1) + 1

    def level_name(self, level: int) -> str:
        return f"p{self.stages - self.levels + level + 1}"

    def sources(self) -> dict[int, list[int]]:
        """For each layer that does not just read the one before it, the layers that it reads."""
        sources = {self.heads: [self.widen(level) for level in range(self.levels)]}
        for level in range(self.levels - 1):
            first, stage = self.top_down(level), self.stages - self.levels + level
            sources[first + 2] = [self.down(stage) + 1]
            sources[first + 3] = [first + 2, first + 1]
            down = self.widen(level) + 1
            sources[down] = [down - 2]
            sources[down + 1] = [down, first - 1]
        return sources
