"""Cutting a network into the stages of a pipeline."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise

import torch
from torch import Tensor, fx, nn

from detection.models.yolov4.network import Network
from detection.models.yolov4.tracing import trace_to_leaves
from detection.utils.errors import InputError, suggestion


def _stays_whole(splits: Sequence[str], _: nn.Module, name: str) -> bool:
    """Modules stay whole, with their recomputation checkpoints, unless a cut lies within."""
    is_cut = any(split.startswith(f"{name}.") for split in splits)
    return "." in name and not is_cut  # the outermost ones pass lists


def cut_into_stages(network: Network, splits: Sequence[str]) -> list[fx.GraphModule]:
    """Splits a network into pipeline stages, which share its modules. Each split begins one.

    A stage takes and returns a tuple of all that later stages need, so a backbone's features and
    an early head's map travel through the stages between. The last stage returns the maps.
    """
    images, *nodes, output = trace_to_leaves(network, partial(_stays_whole, splits)).nodes
    starts = [_first_node_of(split, nodes, network) for split in splits]
    for split, (before, start) in zip(splits, pairwise([0, *starts]), strict=True):
        if start <= before:
            raise InputError(
                f"model.pipeline_splits: a split at {split} leaves an empty stage before it. List "
                "the modules in the order of --print-summary, and do not split at the first "
                "module."
            )

    stages, inputs = [], [images]
    for start, stop in pairwise([0, *starts, len(nodes)]):
        stage_nodes, later = nodes[start:stop], {*nodes[stop:], output}
        needed = [node for node in (*inputs, *stage_nodes) if not later.isdisjoint(node.users)]
        outputs = needed if stop < len(nodes) else output.args[0]
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
        for node in stage_nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        stages.append(fx.GraphModule(network, graph))
        inputs = outputs
    _add_unused_modules(network, stages)
    return stages


def _add_unused_modules(network: Network, stages: Sequence[fx.GraphModule]) -> None:
    """Gives the last stage the weights that no stage runs, so that checkpoints stay complete."""
    held = {name for stage in stages for name in stage.state_dict()}
    owners = [name.rpartition(".")[0] for name in network.state_dict() if name not in held]
    for owner in dict.fromkeys(owners):
        stages[-1].add_submodule(owner, network.get_submodule(owner))


def _first_node_of(split: str, nodes: Sequence[fx.Node], network: Network) -> int:
    for position, node in enumerate(nodes):
        if node.op == "call_module" and f"{node.target}.".startswith(f"{split}."):
            return position
    names = [name for name, _ in network.named_modules() if name]
    if split in names:
        raise InputError(
            f"model.pipeline_splits: {split} is never run, so no stage can begin there. "
            "--print-summary lists the modules that run."
        )
    hint = suggestion(split, names, count=3) or " --print-summary lists the names."
    raise InputError(f"model.pipeline_splits: the network has no module {split}.{hint}")


@torch.no_grad()
def shapes_between(stages: Sequence[nn.Module], shape: Sequence[int]) -> list[list[torch.Size]]:
    """Returns the shapes of each stage's inputs, and then of the head maps.

    `shape` is that of the images: (batch, channels, height, width).
    """
    values: tuple[Tensor, ...] = (torch.empty(tuple(shape), device="meta"),)
    shapes = [[tensor.shape for tensor in values]]
    for stage in stages:
        tensors = chain(stage.named_parameters(), stage.named_buffers())
        blank = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors}
        blank = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in blank.items()
        }
        values = torch.func.functional_call(stage, blank, values)
        shapes.append([tensor.shape for tensor in values])
    return shapes
