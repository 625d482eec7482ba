"""From a resolved config to the components of a detector.

The modules that build a YOLOv4 network need torch, so only the branches for one import them.
"""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from yacs.config import CfgNode

from detection.builder.setup import Setup, input_size
from detection.config.options import SEEDED, VARYING_RESIZES
from detection.data.resizing import Preprocessor, Resizer
from detection.distributed import world
from detection.errors import InputError, counted, notify
from detection.extras import require
from detection.machine import cuda_is_available, physical_cores, usable_cores
from detection.postprocess.nms import Thresholds
from detection.runtimes.protocol import RuntimeOptions
from detection.runtimes.selection import prefers_cuda
from detection.sources.components import Components, ModelInfo
from detection.sources.yolov4 import YoloDecoder
from detection.structures import LayerSummary, Size
from detection.threads import default_threads, torch_threads

if TYPE_CHECKING:
    from detection.export.quantization import Calibration
    from detection.models.network import Network

_ALL_THREADS = min(default_threads(), usable_cores())  # before a stream has taken some of them


def thread_count(config: CfgNode) -> int:
    """The CPU threads that this process's network gets."""
    wanted, ranks = config.system.threads, world().local_size
    if wanted > (cores := usable_cores()):  # they would spin, waiting for those without a core
        wanted = max(cores // ranks, 1)
        notify(
            f"This process may use {counted(cores, 'core')}, so --threads "
            f"{config.system.threads} is lowered to {wanted}."
        )
    threads = wanted or min(default_threads(), cores)
    if ranks > 1:  # torchrun has set torch's own default to 1
        threads = wanted or max(physical_cores() // ranks, 1)
    if config.model.mode == "test_inference" and config.benchmark.streams > 1:
        threads = max((wanted or _ALL_THREADS) // config.benchmark.streams, 1)
    return threads


def using_threads(setup: Setup) -> AbstractContextManager[None]:
    """Gives torch the config's threads for the length of a block."""
    return torch_threads(thread_count(setup.config))


def calibration_for(config: CfgNode, resizer: Preprocessor) -> "Calibration | None":
    if config.model.precision != "int8":
        return None
    if not config.int8.calibration:
        raise InputError(
            "INT8 needs images to calibrate on, separate from the evaluation images. Give "
            "--calibration a folder of about 100 images."
        )
    require("int8", "onnx", "onnxruntime", "nncf")
    from detection.builder.calibration import build_calibration

    return build_calibration(config, resizer)


def calibration_of(setup: Setup) -> "Calibration | None":
    """The images that the model would be calibrated on, without building it."""
    if setup.config.model.precision != "int8":
        return None
    if setup.packaged:
        return calibration_for(setup.config, setup.packaged.preprocessor)
    from detection.builder.network import build_skeleton

    return calibration_for(setup.config, build_resizer(setup.config, build_skeleton(setup)))


def model_info(setup: Setup) -> ModelInfo:
    """Describes the model without building it."""
    if setup.packaged:
        return replace(setup.packaged.info, settings=setup.settings)
    model, checkpoint = setup.config.model, setup.checkpoint
    bare = replace(setup, checkpoint=None)  # a checkpoint may hold all its tensors
    return ModelInfo(
        name=setup.name,
        classes=model.n_classes,
        class_names=tuple(model.class_names) or None,
        weights_format=checkpoint.format if checkpoint else SEEDED,
        is_trained=checkpoint is not None,
        weights=model.weights if checkpoint else None,
        weights_sha256=checkpoint.sha256 if checkpoint else None,
        cfg_sha256=hashlib.sha256(setup.darknet_cfg.encode()).hexdigest(),
        fused=model.fuse_batch_norm and model.normalization == "batch",
        summarize=partial(_layers, bare),
        settings=setup.settings,
        file_bytes=checkpoint.path.stat().st_size if checkpoint else None,
    )


def _layers(setup: Setup, size: Size) -> list[LayerSummary]:
    from detection.builder.network import build_skeleton
    from detection.models.summary import summarize

    with torch_threads(1):  # it needs no more, and a forked child would wait for torch's pool
        return summarize(build_skeleton(setup), size)


def build_components(setup: Setup, network: "Network | None" = None) -> Components:
    """Builds a detector's components around the setup's weights, or around `network`.

    The runtime takes a given network over.
    """
    config, info = setup.config, model_info(setup)
    thresholds = Thresholds.from_settings(setup.settings)
    if packaged := setup.packaged:
        with using_threads(setup):
            options = _runtime_options(config, packaged.preprocessor)
            runtime, decoder = packaged.runtime(options), packaged.decoder(thresholds)
        return Components(packaged.preprocessor, runtime, decoder, info, options.calibration)
    from detection.builder.network import build_network
    from detection.builder.network_runtime import runtime_for

    with using_threads(setup):
        if network is None:
            network = build_network(setup, recomputing=False)
        resizer = build_resizer(config, network)
        options = _runtime_options(config, resizer)
        runtime = runtime_for(network, config, resizer, options)
    decoder = YoloDecoder(network.heads, thresholds)
    return Components(resizer, runtime, decoder, info, options.calibration)


def _runtime_options(config: CfgNode, preprocessor: Preprocessor) -> RuntimeOptions:
    system = config.system
    return RuntimeOptions(
        name=system.runtime,
        precision=config.model.precision,
        device=own_device(system.device) if wants_cuda(config) else system.device,
        threads=thread_count(config),
        instruction_set=system.instruction_set,
        provider=system.provider,
        hint=system.hint,
        shapes_vary=preprocessor.mode in VARYING_RESIZES,
        calibration=calibration_for(config, preprocessor),
    )


def wants_cuda(config: CfgNode) -> bool:
    """Tells whether each rank should take a GPU of its own, if the machine has CUDA."""
    system = config.system
    if system.device == "auto":
        return prefers_cuda(system.runtime, config.model.precision, system.provider)
    return system.device == "cuda"


def own_device(name: str) -> str:
    """Returns this process's device. With several ranks, that is the GPU of its local rank."""
    is_shared_out = len(world().everyone) > 1 and cuda_is_available()
    return f"cuda:{world().local_rank}" if is_shared_out and name in ("auto", "cuda") else name


def build_resizer(config: CfgNode, network: "Network") -> Resizer:
    size = input_size(config)
    return Resizer(config.inference.resize, size, network.coarsest_stride, network.input_channels)
