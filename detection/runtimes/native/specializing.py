"""Fitting a graph to one input shape: the shape of every value, and the fusions that need them."""

from collections import Counter
from dataclasses import replace
from math import prod
from typing import Any

from detection.errors import InputError
from detection.runtimes.native import operations as ops
from detection.runtimes.native.operations import Graph, Shape, Step

Shapes = dict[str, Shape]
"""Of the values that the engine can hold: float tensors with four axes."""


def specialize(graph: Graph, input_shape: Shape | None) -> tuple[Graph, Shapes]:
    """Infers every value's shape for one input shape, and fuses steps.

    A step whose operation does not fit its inputs loses that operation, and runs in torch.

    Args:
        input_shape: None where the input is no map, but an array that steps gather from.
    """
    shapes = {graph.input: input_shape} if input_shape else {}
    others: dict[str, Any] = {}
    steps = []
    for step in graph.steps:
        shape = None
        if isinstance(step.operation, ops.Subgraph):
            steps.append(step)
            continue
        if isinstance(step.operation, ops.Gather):
            axes = step.operation.shape
            shape = axes if isinstance(axes, Shape) else Shape(1, 1, 1, prod(axes))
        elif step.operation is not None and all(name in shapes for name in step.inputs):
            shape = _output_shape(step.operation, [shapes[name] for name in step.inputs])
        if shape is None:
            step = replace(step, operation=None)
            shape = _try_in_torch(step, shapes, others)
        if shape is not None:
            if min(shape) < 1:
                raise InputError(
                    "The image is too small for this network. Use a larger --image-size."
                )
            shapes[step.output] = shape
        steps.append(step)
    fused = _fuse_residuals(_rejoin_slices(steps, shapes), graph.outputs)
    remaining = {graph.input, *(step.output for step in fused)}
    return replace(graph, steps=fused), {name: shapes[name] for name in shapes if name in remaining}


def _output_shape(operation: ops.Operation, inputs: list[Shape]) -> Shape | None:
    first = inputs[0]
    match operation:
        case ops.Convolution(_, window, channels):
            return window.output(first, channels)
        case ops.MaxPool(window):
            return window.output(first, first.channels)
        case ops.Upsample(factor):
            return first._replace(height=first.height * factor, width=first.width * factor)
        case ops.Slice(channels):
            return first._replace(channels=len(range(first.channels)[channels]))
        case ops.Concatenate() if all(shape[:3] == first[:3] for shape in inputs):
            return first._replace(channels=sum(shape.channels for shape in inputs))
        case ops.Pointwise() | ops.Add() | ops.Softmax() if all(shape == first for shape in inputs):
            return first
    return None


def _try_in_torch(step: Step, shapes: Shapes, others: dict[str, Any]) -> Shape | None:
    """Runs the step on zeros. A result that the engine cannot hold goes into `others`."""
    if step.call_torch is None:
        raise InputError(f"The native engine cannot run {step.output}. Use --runtime eager.")
    import torch  # only a torch network has such steps

    zeros = {
        name: torch.zeros(shapes[name]).permute(0, 3, 1, 2)
        for name in step.inputs
        if name in shapes
    }
    result = step.call_torch(others | zeros)
    if isinstance(result, torch.Tensor) and result.ndim == 4 and result.dtype == torch.float32:
        return Shape(*result.permute(0, 2, 3, 1).shape)
    others[step.output] = result
    return None


def _rejoin_slices(steps: list[Step], shapes: Shapes) -> list[Step]:
    """A concatenation takes a value in place of all its slices, which it would have to copy."""
    cuts: dict[str, tuple[str, range]] = {}
    result = []
    for step in steps:
        if isinstance(step.operation, ops.Slice):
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
