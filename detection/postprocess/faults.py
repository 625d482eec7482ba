"""The errors that all decoders share."""

from detection.errors import InputError


def not_finite() -> InputError:
    """The error for an output that holds NaN or infinity."""
    return InputError(
        "The network's output is not finite (NaN or infinity). In FP16 the cause is an overflow: "
        "use --precision fp32. Otherwise, the weights are damaged or are for another network."
    )
