"""What `align` prints."""

from collections.abc import Mapping

from detection.benchmark.alignment.difference import Difference
from detection.benchmark.alignment.forward import Alignment
from detection.reporting.terminal import table
from detection.utils.errors import listing

_KINDS = {"outputs": "Outputs", "gradients": "Gradients", "changes": "Weight updates"}


def format_alignment(result: Alignment, *, all_layers: bool) -> str:
    found = result.detections
    blocks = [
        _differences("Output", result.heads)
        if result.heads
        else "Outputs are compared only as detections: they are sorted lists, or differ in layout.",
        f"Detections of both sides: {found['same']} the same, {found['tied']} tied (kept by one "
        f"side only), {found['different']} different.",
    ]
    if result.is_mostly_tied:
        blocks.append("That is too many ties to be rounding: the boxes or their scores differ.")
    if all_layers and result.layers:
        blocks.append(_differences("Layer", result.layers))
    if not result.layers:
        blocks.append("Layers are not compared: the two sides expose none of the same name.")
    elif first := result.first_layer_past:
        hidden = result.hidden[first]
        blocks.append(
            f"First layer over the tolerance: {first}, at {result.layers[first].relative:.1e}."
            + (f" It is computed together with {listing(hidden)}." if hidden else "")
        )
    else:
        name = max(result.layers, key=lambda name: result.layers[name].relative)
        blocks.append(
            f"All {len(result.layers)} layers are within the tolerance. The largest error is in "
            f"{name}, "
            f"at {result.layers[name].relative:.1e}."
        )
    return "\n\n".join(blocks)


def format_backward(
    result: Mapping[str, Mapping[str, Difference]], tolerance: float, *, all_tensors: bool
) -> str:
    rows = []
    for kind, tensors in result.items():
        order = sorted(tensors, key=lambda name: -tensors[name].relative)
        past = sum(difference.relative > tolerance for difference in tensors.values())
        rows.append(
            (
                _KINDS[kind],
                order[0],
                f"{tensors[order[0]].relative:.1e}",
                f"{past} of {len(tensors)}",
            )
        )
    blocks = [table(("", "Largest error in", "Relative error", "Over the tolerance"), rows, left=2)]
    if all_tensors:
        blocks += [_differences(_KINDS[kind], tensors) for kind, tensors in result.items()]
    return "\n\n".join(blocks)


def _differences(title: str, differences: Mapping[str, Difference]) -> str:
    rows = [
        (name, f"{difference.absolute:.1e}", f"{difference.relative:.1e}")
        for name, difference in differences.items()
    ]
    return table((title, "Absolute", "Relative"), rows)
