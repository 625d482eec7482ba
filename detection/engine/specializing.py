"""Fitting a graph to one input shape: every value's shape, and the fusions that depend on it."""

from collections import Counter
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from detection.engine import graph as ops
from detection.engine.graph import Convolution, Graph, Shape, Step, Strips
from detection.utils.errors import InputError

Shapes = dict[str, Shape]
"""Of the values that the engine can hold: float tensors with four axes."""
Chain = tuple[Convolution, ...]

_MOST_LINKS = 8
_MOST_WEIGHTS = 128 << 10  # every row reads them all, so they must stay in the second-level cache
_MOST_OVERLAP = 0.3  # as a fraction of a strip's rows


def specialize(graph: Graph) -> tuple[Graph, Shapes]:
    """Infers every value's shape for one input shape, and fuses steps.

    A step whose operation does not fit its inputs loses that operation, and falls back.
    """
    shapes = {graph.input: graph.images.shape} if graph.images else {}
    others: dict[str, Any] = {}
    steps = []
    for step in graph.steps:
        shape = None
        if isinstance(step.operation, ops.Subgraph | ops.Select):
            steps.append(step)
            continue
        if isinstance(step.operation, ops.Gather):
            axes = step.operation.shape
            shape = axes if isinstance(axes, Shape) else Shape(1, 1, 1, prod(axes))
        elif step.operation is not None and all(name in shapes for name in step.inputs):
            shape = _output_shape(step.operation, [shapes[name] for name in step.inputs])
        if shape is None:
            step = replace(step, operation=None)
            shape = _try_fallback(step, shapes, others)
        if shape is not None:
            if min(shape) < 1:
                raise InputError(
                    "The image is too small for this network. Use a larger --image-size."
                )
            shapes[step.output] = shape
        steps.append(step)
    _check_levels(steps, shapes)
    fused = _fuse_residuals(_rejoin_slices(steps, shapes), graph.outputs)
    remaining = {step.output for step in fused}
    if not any(isinstance(step.operation, ops.ImageConvolution) for step in fused):
        remaining.add(graph.input)
    return replace(graph, steps=fused), {name: shapes[name] for name in shapes if name in remaining}


def _check_levels(steps: list[Step], shapes: Shapes) -> None:
    cells = None
    for step in steps:
        if isinstance(step.operation, ops.Select):
            cells = shapes[step.inputs[0]][:3]
        elif isinstance(step.operation, ops.SparseConvolution) and shapes[step.output][:3] != cells:
            raise InputError(
                "The head's boxes and scores have other grids. Export the model again."
            )


def _output_shape(operation: ops.Operation, inputs: list[Shape]) -> Shape | None:
    first = inputs[0]
    match operation:
        case ops.Convolution(_, window, channels) | ops.ImageConvolution(_, window, channels):
            return window.output(first, channels)
        case ops.SparseConvolution(_, dense):
            return first._replace(channels=dense.channels)
        case ops.Attention():
            return first._replace(channels=inputs[2].channels)
        case ops.MaxPool(window):
            return window.output(first, first.channels)
        case ops.Upsample(factor):
            return first._replace(height=first.height * factor, width=first.width * factor)
        case ops.ChannelSlice(channels):
            return first._replace(channels=len(range(first.channels)[channels]))
        case ops.Concatenate() if all(shape[:3] == first[:3] for shape in inputs):
            return first._replace(channels=sum(shape.channels for shape in inputs))
        case ops.Pointwise() | ops.Add() | ops.Softmax() if all(shape == first for shape in inputs):
            return first
    return None


def _try_fallback(step: Step, shapes: Shapes, others: dict[str, Any]) -> Shape | None:
    """Runs the step on zeros. A result that is no map goes into `others`."""
    if step.fallback is None:
        raise InputError(f"The native engine cannot run {step.output}. Use --runtime eager.")
    maps = (name for name in step.inputs if name in shapes)
    zeros = {name: np.zeros(shapes[name], np.float32).transpose(0, 3, 1, 2) for name in maps}
    result = step.fallback(others | zeros)[step.output]
    if isinstance(result, np.ndarray):
        return Shape.of_planes(result.shape)
    others[step.output] = result
    return None


def _rejoin_slices(steps: list[Step], shapes: Shapes) -> list[Step]:
    """A concatenation takes a value in place of all its slices, which it would have to copy."""
    cuts: dict[str, tuple[str, range]] = {}
    result = []
    for step in steps:
        if isinstance(step.operation, ops.ChannelSlice):
            (whole,) = step.inputs
            cuts[step.output] = whole, range(shapes[whole].channels)[step.operation.channels]
        elif isinstance(step.operation, ops.Concatenate):
            parts: list[str] = []
            start, reached = 0, None  # of slices that cover a value from its first channel on
            for part in step.inputs:
                whole, cut = cuts.get(part, ("", range(-1, -1)))
                if cut.start == 0:
                    start, reached = len(parts), (whole, 0)
                reached = (whole, cut.stop) if reached == (whole, cut.start) else None
                parts.append(part)
                if reached and cut.stop == shapes[whole].channels:
                    parts[start:] = [whole]
            step = replace(step, inputs=tuple(parts))
        result.append(step)
    return result


def _fuse_residuals(steps: list[Step], outputs: tuple[str, ...]) -> tuple[Step, ...]:
    """A convolution that only a sum reads moves to that sum, and adds the other term itself."""
    readers = Counter([*outputs, *(name for step in steps for name in step.inputs)])
    result: dict[str, Step] = {}
    for step in steps:
        if isinstance(step.operation, ops.Add):
            step = replace(step, operation=ops.Pointwise((ops.Stage(),)))
            for term, other in (step.inputs, step.inputs[::-1]):
                producer = result.get(term)
                if (
                    producer is not None
                    and isinstance(producer.operation, ops.Convolution)
                    and readers[term] == len(producer.inputs) == 1
                ):
                    del result[term]
                    step = replace(producer, output=step.output, inputs=(*producer.inputs, other))
                    break
        result[step.output] = step
    return tuple(result.values())


def fuse_strips(graph: Graph, shapes: Shapes, threads: int) -> tuple[Graph, Shapes]:
    """Joins convolutions into chains, whose inner values then need no memory of their own."""
    readers = Counter([*graph.outputs, *(name for step in graph.steps for name in step.inputs)])
    steps: dict[str, Step] = {}
    for step in graph.steps:
        after = _chain(step)
        producer = steps.get(step.inputs[0]) if after else None
        # A chain ends where a value has other readers, or a residual is added.
        if producer is not None and readers[producer.output] == len(producer.inputs) == 1:
            before, shape = _chain(producer), shapes[step.output]
            if before and _pays(before + after, shape.batch * shape.height / threads):
                del steps[producer.output]
                inputs = (*producer.inputs, *step.inputs[1:])
                step = replace(step, inputs=inputs, operation=Strips(before + after))
        steps[step.output] = step
    remaining = {name: shapes[name] for name in (graph.input, *steps) if name in shapes}
    return replace(graph, steps=tuple(steps.values())), remaining


def _chain(step: Step) -> Chain:
    match step.operation:
        case Strips(chain):
            return chain
        case Convolution(layer) as convolution if (
            layer.works_by_rows and not convolution.adds_coarse
        ):
            return (convolution,)
    return ()


def _pays(chain: Chain, rows_per_thread: float) -> bool:
    overlap, stride = 0.0, 1  # what two strips both compute, in rows of the chain's output
    for window in (link.window for link in reversed(chain[1:])):
        stride *= window.stride[0]
        reach = window.dilation[0] * (window.size[0] - 1) + 1
        overlap += max(reach - window.stride[0], 0) / stride
    return (
        len(chain) <= _MOST_LINKS
        and sum(link.layer.weight_count for link in chain) <= _MOST_WEIGHTS
        and overlap <= _MOST_OVERLAP * rows_per_thread
        and rows_per_thread >= 2
    )
