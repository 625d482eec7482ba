"""A network with all that changes as it learns, and the optimiser step that changes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from detection.models.yolov4.network import Network
from detection.models.yolov4.summary import head_sizes
from detection.runtimes.torch_network import on_device
from detection.structures import Size
from detection.training.averaging import MovingAverage
from detection.training.backward import Backward
from detection.training.batches import MicroBatch
from detection.training.loss import Loss
from detection.training.optimizing import Recipe, apply_schedule, build_optimizer
from detection.utils.distributed import World
from detection.utils.errors import InputError

# The parts of a state. Each is followed by a name in the network's state dict.
AVERAGE, WEIGHTS, OPTIMIZER = "", "training.weights.", "training.optimizer."
_SCALE, _GOOD_STEPS = "training.scaler.scale", "training.scaler.good_steps"


class NotFiniteError(InputError):
    """The loss or its gradient is not finite, so the step was not taken."""


@dataclass(frozen=True)
class StepReport:
    losses: list[float]  # the loss's TERMS
    gradient_norm: float | None  # before clipping. None if FP16 overflowed
    rate: float  # the learning rate


def freeze(network: Network, modules: Sequence[nn.Module], *, norms: bool) -> None:
    """Freezes `modules`, and puts the rest of the network in training mode.

    With `norms`, every batch norm also keeps its running statistics.
    """
    network.train()
    for module in modules:
        module.eval().requires_grad_(False)
    for module in network.modules():
        if norms and isinstance(module, nn.BatchNorm2d):
            module.eval()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("training.frozen leaves nothing to train. Freeze fewer modules.")


class Learner:
    def __init__(
        self,
        network: Network,
        backward: Backward,
        loss: Loss,
        recipe: Recipe,
        world: World,
        *,
        device: torch.device,
        scales_loss: bool = False,
        max_gradient_norm: float = 0.0,
        average_decay: float = 0.0,
    ) -> None:
        self.device, self.recipe = device, recipe
        self._backward, self._loss, self._world = backward, loss, world
        self._max_gradient_norm = max_gradient_norm
        self._grids = cache(partial(head_sizes, network))
        self._parameters = dict(backward.own.named_parameters())
        self._weights = backward.own.state_dict()
        self._optimizer = build_optimizer(network, backward.own, recipe)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=scales_loss)
        self._average = MovingAverage(self._weights, average_decay)

    def step(self, batches: Sequence[MicroBatch], number: int) -> StepReport:
        """Takes one optimiser step, on all ranks. `number` counts from 0 over all epochs."""
        self._optimizer.zero_grad()
        with on_device(self.device, len(batches[0].images), autotune=True):
            losses = self._add_gradients(batches)
        if not all(map(math.isfinite, losses)):
            raise NotFiniteError(f"The loss is not finite in step {number + 1}.")
        norm = self._unscale_and_clip()
        if not (math.isfinite(norm) or self._scaler.is_enabled()):
            raise NotFiniteError(f"The gradient is not finite in step {number + 1}.")
        apply_schedule(self._optimizer, self.recipe, number)
        if self._learning():
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._average.update(number)
        return StepReport(losses, norm if math.isfinite(norm) else None, self.recipe.rate(number))

    def _add_gradients(self, batches: Sequence[MicroBatch]) -> list[float]:
        replicas, size = self._world.replicas, Size(*batches[0].images.shape[2:0:-1])
        grids = self._grids(size)
        assigned = [self._loss.assign(batch.targets, grids, size) for batch in batches]
        local_counts = torch.tensor([list(map(len, levels)) for levels in assigned]).sum(dim=0)
        counts = replicas.sum(local_counts).tolist()
        images = sum(len(micro_batch.images) for micro_batch in batches) * len(replicas)
        total = torch.zeros(3, device=self.device)

        def objective(maps: Sequence[Tensor], number: int) -> Tensor:
            terms = self._loss(maps, assigned[number], counts, images)
            total.add_(terms.detach())
            return self._scaler.scale(terms.sum() * images * len(replicas))  # DDP averages

        inputs = [
            micro_batch.images.to(self.device).permute(0, 3, 1, 2) / 255 for micro_batch in batches
        ]
        self._backward(inputs, objective)
        return self._world.everyone.sum(total.cpu()).tolist()

    def _learning(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters.values() if parameter.grad is not None]

    def _unscale_and_clip(self) -> float:
        """Returns the norm of the whole network's gradient, over all stages."""
        learning = self._learning()
        gradients = [parameter.grad for parameter in learning if parameter.grad is not None]
        local_norm = nn.utils.get_total_norm(gradients).cpu().double() / self._scaler.get_scale()
        norm = self._world.pipeline.sum(local_norm.square()).sqrt()
        if not learning:
            return float(norm)
        if not norm.isfinite():  # so that every stage's scaler skips the step
            gradients[0].fill_(math.inf)
        self._scaler.scale(
            local_norm.to(self.device)
        )  # a stage without the loss has not set it up yet
        self._scaler.unscale_(self._optimizer)
        if self._max_gradient_norm:
            nn.utils.clip_grads_with_norm_(learning, self._max_gradient_norm, norm.float())
        return float(norm)

    def state(self) -> dict[str, Tensor]:
        """Gathers the first replica's training state on the CPU. All ranks must call this."""
        local_state = {AVERAGE + name: tensor for name, tensor in self._average.tensors.items()}
        local_state |= {WEIGHTS + name: tensor for name, tensor in self._weights.items()}
        for name, parameter in self._parameters.items():
            slots = self._optimizer.state.get(parameter, {})
            local_state |= {f"{OPTIMIZER}{name}.{slot}": tensor for slot, tensor in slots.items()}
        if self._scaler.is_enabled() and self._learning():
            scaler = self._scaler.state_dict()
            local_state[_SCALE] = torch.tensor(scaler["scale"])
            local_state[_GOOD_STEPS] = torch.tensor(scaler["_growth_tracker"])
        local_state = {name: tensor.cpu().contiguous() for name, tensor in local_state.items()}
        parts = self._world.pipeline.gather(local_state) if self._world.replicas.is_main else []
        return {name: tensor for part in parts for name, tensor in part.items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads a training state, which any number of ranks and stages may have saved."""
        for name, tensor in self._weights.items():
            tensor.copy_(state[WEIGHTS + name])
            self._average.tensors[name].copy_(state[AVERAGE + name])
        for key, stored in state.items():
            name, _, slot = key.removeprefix(OPTIMIZER).rpartition(".")
            if key.startswith(OPTIMIZER) and name in self._parameters:
                parameter = self._parameters[name]
                value = torch.empty_like(parameter).copy_(stored) if stored.ndim else stored.clone()
                if parameter.requires_grad:
                    self._optimizer.state[parameter][slot] = value
        if _SCALE in state and self._scaler.is_enabled():
            known = {"scale": float(state[_SCALE]), "_growth_tracker": int(state[_GOOD_STEPS])}
            self._scaler.load_state_dict(self._scaler.state_dict() | known)
