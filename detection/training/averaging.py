"""Averages of weights: a moving one during training, and one over finished checkpoints."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from detection.models.yolov4.checkpoints.safetensors_file import write_tensors
from detection.models.yolov4.model import YoloV4Model
from detection.utils.errors import InputError, notify
from detection.utils.files import atomic_path


class MovingAverage:
    """The exponential moving average (EMA) of a state dict that is updated in place."""

    def __init__(self, live: Mapping[str, Tensor], decay: float) -> None:
        self._live, self._decay = live, decay
        self.tensors = {name: tensor.clone() for name, tensor in live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # It forgets faster at first, or a short training would mostly keep its starting weights.
        decay = min(self._decay, (1 + step) / (10 + step))
        for name, average in self.tensors.items():
            if average.is_floating_point():
                average.lerp_(self._live[name], 1 - decay)
            else:
                average.copy_(self._live[name])


def shares_of(count: int, decay: float) -> list[float]:
    """Returns `count` averaging weights that sum to 1, each `decay` times the next."""
    weights = [decay ** (count - 1 - position) for position in range(count)]
    return [weight / sum(weights) for weight in weights]


def weighted_average(
    states: Iterable[Mapping[str, Tensor]], shares: Sequence[float]
) -> dict[str, Tensor]:
    """Averages state dicts in FP64, one at a time. Counters are taken from the last."""
    total: dict[str, Tensor] = {}
    for state, factor in zip(states, shares, strict=True):
        for name, tensor in state.items():
            is_number = tensor.is_floating_point()
            total[name] = total.get(name, 0) + factor * tensor.double() if is_number else tensor
    return {name: x.float() if x.is_floating_point() else x for name, x in total.items()}


def average_checkpoints(
    models: Sequence[YoloV4Model], factors: Sequence[float], target: Path
) -> None:
    """Writes the weighted average of the models' weights as a safetensors file."""
    averaged = weighted_average(_states(models), factors)
    is_fused = averaged.keys() != models[-1].skeleton.state_dict().keys()
    if is_fused:
        notify(
            "The checkpoints' batch norms are folded into their convolutions, so the result only "
            "approximates the average of the trained weights."
        )
    with atomic_path(target) as partial:
        write_tensors(partial, averaged, models[-1].description(fused=is_fused))


def _states(models: Sequence[YoloV4Model]) -> Iterator[dict[str, Tensor]]:
    first = None
    for model in models:
        if model.checkpoint is None:
            raise InputError("Random weights (`seeded`) cannot be averaged. Pass checkpoint files.")
        network = model.blank_network()
        model.checkpoint.load_into(network)
        traits = {
            "layers": str(network),
            "anchors": network.heads,
            "class names": model.settings.model.class_names,
        }
        first = first or traits
        if differing := [name for name in traits if traits[name] != first[name]]:
            raise InputError(
                f"{model.checkpoint.path} differs from the first checkpoint in its "
                f"{' and '.join(differing)}. Average only checkpoints from the same training run."
            )
        yield network.state_dict()
