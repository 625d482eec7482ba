"""Recomputation checkpoints: activations that are made again in the backward pass, not kept."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from detection.errors import InputError, suggestion


def recompute_in_backward(network: nn.Module, names: Iterable[str]) -> None:
    """Changes the named modules in place. Outputs, gradients and the state dict stay the same."""
    modules = {name: module for name, module in network.named_modules() if name}
    for name in names:
        if name not in modules:
            hint = suggestion(name, modules, count=3) or " --print-summary lists the names."
            raise InputError(f"model.recomputation_ckpts: the network has no module {name}.{hint}")
        module = modules[name]
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            # Never called themselves, these stand for their members.
            recompute_in_backward(module, [member for member, _ in module.named_children()])
        else:
            module.forward = partial(_checkpointed_forward, module)


def _checkpointed_forward(module: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(
        forward,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _spare_buffers(module)),
    )


@contextmanager
def _spare_buffers(module: nn.Module) -> Iterator[None]:
    """Lets the second forward pass update copies, so running statistics move once per step."""
    originals = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    for owner, name, buffer in originals:
        setattr(owner, name, buffer.clone())
    try:
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)
