"""Choosing the chains of convolutions that run in strips of rows (see kernels/strips.hpp)."""

from collections import Counter
from dataclasses import replace

from detection.runtimes.native.operations import Convolution, Graph, Step, Strips
from detection.runtimes.native.specializing import Shapes

Chain = tuple[Convolution, ...]

_MOST_LINKS = 8
_MOST_WEIGHTS = 128 << 10  # every row reads them all, so they must stay in the second-level cache
_MOST_OVERLAP = 0.3  # as a fraction of a strip's rows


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
        case Convolution(layer) as convolution if layer.works_by_rows:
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
