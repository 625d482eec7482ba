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
    steps: list[ops.Step],
    outputs: Sequence[str],
    heads: Sequence[Head | DistanceHead],
    labels: Sequence[int] = (),
) -> list[ops.Step]:
    """Moves each level's sparse steps to the end, behind the selection of its cells.

    With `labels`, only those classes' scores select a cell, and the others' are sparse too.
    """
    for level, head in enumerate(heads):
        producers = {step.output: step for step in steps}
        if isinstance(head, DistanceHead):
            place, gated = 2 * level + 1, outputs[2 * level : 2 * level + 1 + bool(labels)]
            scores = _with_rows(producers.get(outputs[place]), list(labels) or None)
        else:
            place, gated = level, [outputs[level]]
            scores = _objectness(producers, outputs[level], len(head.anchors))
        if scores is None:
            continue
        added = [] if scores.output in producers else [scores]
        needed = [scores.output, *(name for name in outputs if name not in gated)]
        if not (reaches := _reaches([*steps, *added], gated, needed)):
            continue
        selection = ops.Select(place, max(reaches.values()))
        moved = [_sparse(x, place, reaches[x.output]) for x in steps if x.output in reaches]
        steps = [
            *(step for step in steps if step.output not in reaches),
            *added,
            ops.Step(f"cells:{scores.output}", (scores.output,), selection, label="selection"),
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
        case ops.Filters(weights) if (fields := len(weights) // anchors) > _OBJECTNESS:
            return _with_rows(producers[output], list(range(_OBJECTNESS, len(weights), fields)))
    return None


def _with_rows(step: ops.Step | None, rows: list[int] | None) -> ops.Step | None:
    """Returns a convolution that gives only these of the step's channels. None means all."""
    if step is None or not isinstance(filters := step.operation, ops.Filters):
        return None
    if rows is None or filters.groups != 1 or filters.adds_coarse:
        return None if rows else step
    count = len(filters.weights)
    stages = tuple(
        replace(
            stage,
            scale=np.full(count, stage.scale, np.float32)[rows],
            shift=np.full(count, stage.shift, np.float32)[rows],
        )
        for stage in filters.stages
    )
    operation = replace(filters, weights=filters.weights[rows], stages=stages, is_added=True)
    return replace(step, output=f"scores:{step.output}", operation=operation)


def _reaches(
    steps: Sequence[ops.Step], outputs: Sequence[str], needed: Sequence[str]
) -> dict[str, int]:
    """Says for each value that serves only `outputs` how far around a cell it is needed."""
    reaches: dict[str, int] = {}
    wanted, everywhere = dict.fromkeys(outputs, 0), set(needed)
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
