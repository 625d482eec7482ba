"""Moving a 1x1 convolution in front of the upsampling that feeds it, as in a feature pyramid.

conv(concat(upsample(a), b)) is upsample(conv_a(a)) + conv_b(b). So a's share of the products is
computed for a quarter of the pixels, and neither the upsampled map nor the joined one exists.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from detection.engine import graph as ops

_POINT = ops.Window((1, 1), (1, 1), (0, 0), (0, 0))
_FEW_FILTERS = 16  # so few have a kernel of their own, which adds no coarse map


def convolve_before_upsampling(steps: list[ops.Step], outputs: Sequence[str]) -> list[ops.Step]:
    """Rewrites each such concatenation that only 1x1 convolutions read."""
    producers, readers = {step.output: step for step in steps}, defaultdict(list)
    for step in steps:
        for name in step.inputs:
            readers[name].append(step)
    replaced: dict[str, list[ops.Step]] = {}
    for joined in steps:
        # A step with a fallback has inputs whose shapes are not yet known to fit.
        if joined.operation != ops.Concatenate() or joined.fallback or len(joined.inputs) != 2:
            continue
        if joined.output in outputs or not all(map(_is_pointwise, readers[joined.output])):
            continue
        for place, name in enumerate(joined.inputs):
            upsampling = producers.get(name)
            if not upsampling or upsampling.operation != ops.Upsample(2) or name in outputs:
                continue
            source = producers.get(upsampling.inputs[0])
            if source and isinstance(source.operation, ops.Filters) and len(readers[name]) == 1:
                count, other = len(source.operation.weights), joined.inputs[1 - place]
                coarse = slice(None, count) if place == 0 else slice(-count, None)
                fine = slice(count, None) if place == 0 else slice(None, -count)
                replaced |= {name: [], joined.output: []}
                for reader in readers[joined.output]:
                    replaced[reader.output] = _split(reader, source.output, coarse, other, fine)
                break
    return [new for step in steps for new in replaced.get(step.output, [step])]


def _is_pointwise(step: ops.Step) -> bool:
    match step.operation:
        case ops.Filters(weights, window, 1):
            return window == _POINT and len(weights) > _FEW_FILTERS
    return False


def _split(step: ops.Step, small: str, coarse: slice, large: str, fine: slice) -> list[ops.Step]:
    """`coarse` and `fine` are the input channels that come from the two maps."""
    filters = step.operation
    assert isinstance(filters, ops.Filters)
    first = ops.Filters(filters.weights[:, coarse], _POINT, 1, (ops.Stage(),), is_added=True)
    second = replace(filters, weights=filters.weights[:, fine], adds_coarse=True)
    name = f"coarse:{step.output}"
    return [
        replace(step, output=name, inputs=(small,), operation=first),
        replace(step, inputs=(large, name), operation=second),
    ]
