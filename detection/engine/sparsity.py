"""Finding the convolutions of a detector's head that are needed only where there is a detection.

A cell's scores are computed everywhere. What serves only its box, or the classes behind its
objectness, is computed afterwards, at the cells whose scores pass and as far around them as the
later windows reach.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detection.engine import graph as ops
from detection.structures import DistanceHead, Head

_OBJECTNESS, _MOST_REACH = 4, 16  # its place among an anchor's fields; in cells


def sparsify(
    steps: list[ops.Step], outputs: Sequence[str], heads: Sequence[Head | DistanceHead]
) -> list[ops.Step]:
    """Moves each level's sparse steps to the end, behind the selection of its cells."""
    for level, head in enumerate(heads):
        producers, added = {step.output: step for step in steps}, []
        if isinstance(head, DistanceHead):
            place, boxes, scores = 2 * level + 1, outputs[2 * level], outputs[2 * level + 1]
        elif objectness := _objectness(producers, outputs[level], len(head.anchors)):
            place, boxes, scores = level, outputs[level], objectness.output
            added = [] if scores in producers else [objectness]
        else:
            continue
        needed = [scores, *(name for name in outputs if name != boxes)]
        reaches = _reaches([*steps, *added], boxes, needed)
        if not (reaches and (added or isinstance(_operation(producers, scores), ops.Filters))):
            continue
        selection = ops.Select(place, max(reaches.values()))
        moved = [_sparse(x, place, reaches[x.output]) for x in steps if x.output in reaches]
        steps = [
            *(step for step in steps if step.output not in reaches),
            *added,
            ops.Step(f"cells:{scores}", (scores,), selection, label="selection of cells"),
            *moved,
        ]
    return steps


def _operation(producers: dict[str, ops.Step], name: str) -> ops.Operation | None:
    return producers[name].operation if name in producers else None


def _objectness(producers: dict[str, ops.Step], output: str, anchors: int) -> ops.Step | None:
    """Returns the step that computes nothing but the objectness. It may be a new one."""
    match _operation(producers, output):
        case ops.Concatenate() if len(parts := producers[output].inputs) == 3:  # as in YOLOX
            first, second = (_operation(producers, name) for name in parts[:2])
            widths = [len(x.weights) for x in (first, second) if isinstance(x, ops.Filters)]
            return producers[parts[1]] if (widths, anchors) == ([_OBJECTNESS, 1], 1) else None
        case ops.Filters(weights, _, 1, stages) as filters if len(weights) // anchors > _OBJECTNESS:
            rows = slice(_OBJECTNESS, None, len(weights) // anchors)
            own = tuple(
                replace(
                    stage,
                    scale=np.full(len(weights), stage.scale, np.float32)[rows],
                    shift=np.full(len(weights), stage.shift, np.float32)[rows],
                )
                for stage in stages
            )
            operation = replace(filters, weights=weights[rows].copy(), stages=own, is_added=True)
            return replace(producers[output], output=f"objectness:{output}", operation=operation)
    return None


def _reaches(steps: Sequence[ops.Step], output: str, needed: Sequence[str]) -> dict[str, int]:
    """Says for each value that serves only `output` how far around a cell it is needed."""
    reaches: dict[str, int] = {}
    wanted, everywhere = {output: 0}, set(needed)
    for step in reversed(steps):
        radius = _radius(step.operation) if step.output in wanted.keys() - everywhere else None
        if radius is None or wanted[step.output] > _MOST_REACH:
            everywhere.update(step.inputs)
            continue
        reaches[step.output] = reach = wanted[step.output]
        wanted |= {name: max(wanted.get(name, 0), reach + radius) for name in step.inputs}
    return reaches


def _radius(operation: ops.Operation | None) -> int | None:
    """How far from a cell a step reads its inputs. None if it cannot run at single cells."""
    match operation:
        case ops.Concatenate():
            return 0
        case ops.Filters(_, ops.Window(size, (1, 1), before, after, dilation), adds_coarse=False):
            axes = zip(size, dilation, before, after, strict=True)
            keeps_size = all(gap * (taps - 1) == start + end for taps, gap, start, end in axes)
            return max(*before, *after) if keeps_size else None
    return None


def _sparse(step: ops.Step, place: int, reach: int) -> ops.Step:
    if not isinstance(step.operation, ops.Filters):
        return step
    return replace(step, operation=replace(step.operation, near=ops.Select(place, reach)))
