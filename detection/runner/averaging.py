"""Making one checkpoint from several of the same network."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from detection.builder.network import blank_network, build_skeleton, description_of, require_network
from detection.builder.setup import Setup
from detection.checkpoints.safetensors_file import write_tensors
from detection.errors import InputError, notify
from detection.files import atomic_path
from detection.training.averaging import weighted_average


def average_checkpoints(setups: Sequence[Setup], factors: Sequence[float], target: Path) -> None:
    """Writes the weighted average of the setups' weights as a safetensors file."""
    averaged = weighted_average(_states(setups), factors)
    is_fused = averaged.keys() != build_skeleton(setups[-1]).state_dict().keys()
    if is_fused:
        notify(
            "The checkpoints' batch norms are folded into their convolutions, so the result only "
            "approximates the average of the trained weights."
        )
    with atomic_path(target) as partial:
        write_tensors(partial, averaged, description_of(setups[-1], fused=is_fused))


def _states(setups: Sequence[Setup]) -> Iterator[dict[str, Tensor]]:
    first = None
    for setup in setups:
        require_network(setup)
        if setup.checkpoint is None:
            raise InputError("Random weights (`seeded`) cannot be averaged. Pass checkpoint files.")
        network = blank_network(setup)
        setup.checkpoint.load_into(network)
        traits = {
            "layers": str(network),
            "anchors": network.heads,
            "class names": setup.settings["model.class_names"],
        }
        first = first or traits
        if differing := [name for name in traits if traits[name] != first[name]]:
            raise InputError(
                f"{setup.checkpoint.path} differs from the first checkpoint in its "
                f"{' and '.join(differing)}. Average only checkpoints from the same training run."
            )
        yield network.state_dict()
