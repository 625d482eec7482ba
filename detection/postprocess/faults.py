"""The errors that all decoders share."""

from detection.errors import InputError


def not_finite() -> InputError:
    """The error for an output that holds NaN or infinity."""
    return InputError(
        "The network's output is not finite. In half precision this is an overflow: use "
        "--precision single. Otherwise the weights are damaged or are for another network."
    )
