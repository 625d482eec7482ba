"""From a resolved config to the runtime of a YOLOv4 network."""

from dataclasses import replace

from yacs.config import CfgNode

from detection.data.resizing import Resizer
from detection.distributed import world
from detection.errors import InputError
from detection.models.network import Network
from detection.runtimes.network_selection import create_runtime, torch_device
from detection.runtimes.protocol import Runtime, RuntimeOptions
from detection.runtimes.selection import refuse_others_keys


def runtime_for(
    network: Network, config: CfgNode, resizer: Resizer, options: RuntimeOptions
) -> Runtime:
    """Starts a runtime that takes the network over: a pipeline, if the ranks form one."""
    if config.model.pipeline_splits and len(world().pipeline) > 1:
        return _pipelined(network, config, resizer, options)
    return create_runtime(network, options)


def _pipelined(
    network: Network, config: CfgNode, resizer: Resizer, options: RuntimeOptions
) -> Runtime:
    from detection.runtimes.pipelined import PipelinedRuntime

    if options.name not in ("auto", "eager") or options.precision in ("int8", "int16"):
        raise InputError(
            "Pipeline parallelism needs the eager runtime and a floating-point precision. Leave "
            "out --runtime and --precision int8 or int16, or leave out model.pipeline_splits."
        )
    refuse_others_keys(replace(options, name="eager"))
    if options.shapes_vary:
        raise InputError(
            "A pipeline needs one fixed shape, and --resize rect gives each image its own. "
            "Give --resize letterbox."
        )
    return PipelinedRuntime(
        network,
        config.model.pipeline_splits,
        (config.model.micro_batch_size, *resizer.size[::-1], resizer.channels),
        world().pipeline,
        "single" if options.precision == "auto" else options.precision,
        torch_device(options.device),
    )
