"""The table of widths and repeats from which every Scaled-YOLOv4 network is built."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class StageTable:
    stem_width: int
    stage_widths: tuple[int, ...]
    stage_repeats: tuple[int, ...]
    neck_widths: tuple[int, ...]  # a level each, fine to coarse
    neck_repeats: int
    head_widths: tuple[int, ...]
    plain_first_stage: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        """Each stage halves the map, and the levels are the last stages."""
        stages = range(1, len(self.stage_widths) + 1)
        return tuple(2**stage for stage in stages[-len(self.neck_widths) :])

    def scaled(self, width_multiple: float, depth_multiple: float) -> "StageTable":
        def width(channels: int) -> int:
            return channels if width_multiple == 1 else math.ceil(channels * width_multiple / 8) * 8

        def depth(repeats: int) -> int:
            return max(round(repeats * depth_multiple), 1) if repeats > 1 else repeats

        return replace(
            self,
            stem_width=width(self.stem_width),
            stage_widths=tuple(map(width, self.stage_widths)),
            stage_repeats=tuple(map(depth, self.stage_repeats)),
            neck_widths=tuple(map(width, self.neck_widths)),
            neck_repeats=depth(self.neck_repeats),
            head_widths=tuple(map(width, self.head_widths)),
        )
