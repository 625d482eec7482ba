"""The groups of flags that the commands are put together from, and their short help."""

from argparse import SUPPRESS
from dataclasses import replace

from detection.cli.arguments import (
    DETECTION_FLAGS,
    INT8_FLAGS,
    MODEL_FLAGS,
    PIXEL_RANGE,
    RUNTIME_FLAGS,
    Flag,
)

# fmt: off
BATCH_SIZE = Flag("--micro-batch-size", "model.micro_batch_size", "N", aliases=("--batch-size",))
_NO_BATCHES = replace(BATCH_SIZE, help=SUPPRESS)  # known, so that its refusal can say why
JOB = (
    Flag("--benchmark", "model.mode", sets="test_inference",
        help="Measure only latency: warm up, then time batches for a minute. No dataset is "
        "needed."),
    Flag("--resume", "resume", "RUN", help="Resume the interrupted run in this folder."),
    Flag("--no-eval", "eval.metrics", sets=False, help="Detect and time, but do not compute AP."),
    Flag("--compile-only", "compile_only", sets=True,
        help="Compile or convert the model into the cache, and stop."),
    Flag("--profile-dir", "profile_dir", "DIR",
        help="After measuring, write a Chrome trace and a table of time per layer there."),
    Flag("--show-config", "show_config", sets=True, help="Print the merged config and stop."),
    Flag("--print-summary", "print_summary", sets=True,
        help="Print the layers, their shapes, parameters and FLOPs, and stop."),
)
BENCHMARK = (
    Flag("--seconds", "benchmark.seconds", "S", help="Measure for this long. Default: 60."),
    Flag("--iterations", "benchmark.iterations", "N",
        help="Measure N batches (or N queries of a scenario) instead, however long they take."),
    Flag("--with-accuracy", "benchmark.accuracy", sets=True),
    Flag("--scenario", "benchmark.scenario", "NAME",
        help="Run an MLPerf scenario with MLCommons' LoadGen: single-stream, multi-stream, offline "
        "or server."),
    Flag("--rate", "benchmark.rate", "N"),
    Flag("--latency-bound-ms", "benchmark.latency_bound_ms", "MS"),
    Flag("--streams", "benchmark.streams", "N"),
)
BASELINE = Flag("--baseline", "baseline", "RUN",
    help="The folder of an earlier run to compare with.")
AP_GATES = (
    Flag("--min-ap", "min_ap", "AP", help="Fail if AP is below this, written as 0.35 or 35%."),
    Flag("--max-ap-drop", "max_ap_drop", "AP",
        help="Fail if AP is more than this below the baseline's. 0.01 and 1% both mean one point."),
)
SPEED_GATES = (
    Flag("--max-p90-ms", "max_p90_ms", "MS",
        help="Fail if the 90th percentile (p90) of the total latency is above this."),
    Flag("--max-slowdown", "max_slowdown", "FRACTION",
        help="Fail if the median time per image is more than this above the baseline's, written "
        "as 10% or 1.1x, and the slowdown is significant."),
)
GATES_TITLE = "gates (pass/fail checks for CI; a failure gives exit status 1)"
TRACKER = (
    Flag("--wandb", "wandb", sets=True,
        help="Log the config, metrics and example images to Weights & Biases."),
    Flag("--tensorboard", "tensorboard", sets=True,
        help="Log the same for TensorBoard, in the run's folder."),
)
REPORT = (
    Flag("--no-report", "report.html", sets=False, help="Do not write report.html."),
    *TRACKER,
)
QUESTION = (
    Flag("--under-ms", "under_ms", "MS",
        help="Recommend only a case whose 90th percentile (p90) latency is within this."),
    Flag("--min-ap", "min_ap", "AP", help="Recommend the fastest case with at least this AP."),
    Flag("--keep-ap", "keep_ap", "FRACTION",
        help="Recommend the fastest case with at least this fraction of the best AP. Default: 99%, "
        "or an AP that is not significantly below the best."),
)
SWEEP = (
    Flag("--output", "output", "DIR",
        help="The sweep's folder. Cases that are already there are not run again. "
        "Default: a new folder under runs/."),
    Flag("--time-limit", "time_limit", "S", help="Seconds that a case may take. Default: 14400."),
    Flag("--retry", "retry", sets=True, help="Also rerun the cases that failed before."),
    Flag("--no-eval", "eval.metrics", sets=False, help="Time the cases, but do not compute AP."),
)
GOAL = (
    Flag("--fps", "fps", "N", help="At least this many frames a second, at the p90 latency."),
    Flag("--under-ms", "under_ms", "MS", help="The same limit, as the p90 latency."),
    Flag("--min-ap", "min_ap", "AP", help="At least this AP."),
    Flag("--keep-ap", "keep_ap", "FRACTION", help="At least this fraction of the best case's AP."),
)
TUNE = (
    Flag("--minutes", "minutes", "N", help="The time for the whole job. Default: 10."),
    Flag("--output", "output", "DIR",
        help="The folder for the results. Give it again to resume, or to try another goal. "
        "Default: a new folder under runs/."),
    REPORT[0],
)
DATA = (
    Flag("--data", "dataset.path", "PATH"),
    Flag("--split", "dataset.split", "NAME"),
    Flag("--limit", "dataset.limit", "N"),
    Flag("--skip-bad", "dataset.skip_bad", sets=True),
    Flag("--eval-max-detections", "eval.max_detections", "N"),
    Flag("--slices", "dataset.slices", "CSV"),
    Flag("--reference", "dataset.reference", "MODEL"),
)
CORRUPT = Flag("--corrupt", "dataset.corruption", "NAME[:1-5]")
CORRUPTIONS = Flag("--corrupt", "corrupt", "NAME[:1-5],...",
    help="Measure under dark, blur, noise or jpeg. A list or a range of severities, as in "
    "dark:1-5,blur:1-5, makes a case of each and of the clean images, and draws AP against "
    "severity.")
THRESHOLD = (
    Flag("--min-precision", "eval.min_precision", "P"),
    Flag("--min-recall", "eval.min_recall", "R"),
)
THRESHOLD_TITLE = "the confidence threshold to deploy (by default, the one with the best F1)"
RESULT_IDS = (
    Flag("--image-ids", "image_ids", "auto|ids|names",
        help="Whether image_id in the results is the dataset's id or a file name."),
    Flag("--category-ids", "category_ids", "auto|ids|from-0|from-1|coco|coco-80|names",
        help="Whether category_id is the dataset's id, a class index, COCO's id or a class name."),
    Flag("--box-format", "box_format", "auto|xywh|xyxy|cxcywh|yxyx",
        help="Whether bbox in the results is top left and size, corners, centre and size, or "
        "corners with y first."),
)
LOADING = (
    Flag("--class-map", "dataset.class_map", "PAIRS"),
    PIXEL_RANGE,
    BATCH_SIZE,
    Flag("--num-workers", "system.num_workers", "N"),
)
OUTPUT = (
    Flag("--output", "output", "DIR",
        help="The folder for the results. Default: a new folder under runs/."),
    Flag("--force", "force", sets=True, help="Replace an earlier run in that folder."),
    Flag("--label", "report.label", "NAME"),
    Flag("--verbose", "eval.verbose", sets=True),
)
PLOT = (
    Flag("--plot-output", "inference.plot_output", sets=True),
    Flag("--plot-step", "inference.plot_step", "N"),
    Flag("--plot-dir", "inference.plot_dir", "DIR"),
    Flag("--plot-threshold", "inference.plot_threshold", "T"),
)
DETECT = (
    Flag("--output", "output", "DIR",
        help="The folder for the results. Default: a new folder under runs/."),
    Flag("--plot-threshold", "inference.plot_threshold", "T", aliases=("--threshold",),
        help="The confidence threshold, if --conf is not given. Default: 0.25."),
    replace(BATCH_SIZE, help="With --tile: tiles per batch."),
)
EXPORT = (
    Flag("--output", "output", "FILE",
        help="The file to write. Its extension sets the format: .onnx, .safetensors, or .weights "
        "for Darknet, with a .cfg and a .names beside it."),
    Flag("--force", "force", sets=True, help="Replace existing files."),
    Flag("--no-fuse", "model.fuse_batch_norm", sets=False,
        help="Do not fold batch norms into their convolutions."),
)
ONNX = (
    Flag("--dynamic-batch", "dynamic_batch", sets=True, help="Accept any batch size."),
    Flag("--dynamic-size", "dynamic_size", sets=True,
        help="Accept any height and width that are multiples of the network's largest stride."),
    BATCH_SIZE,
    Flag("--precision", "model.precision", "fp32|int16|int8",
        help="Number format of the network. An int16 file is FP32, and asks the engine for int16."),
    *INT8_FLAGS,
    PIXEL_RANGE,
)
ALIGN = (
    Flag("--against", "against", "SETTINGS",
        help="Settings of the reference, such as runtime=native,fused=false. Others are precision, "
        "device, provider, weights, config, model, family, head, recomputation and any config key. "
        "Default: eager PyTorch in FP32 on the CPU, or ONNX Runtime for an ONNX file or an "
        "Ultralytics checkpoint."),
    Flag("--tolerance", "tolerance", "T",
        help="The largest relative error that passes. Default: depends on the precision."),
    Flag("--backward", "backward", sets=True,
        help="Compare both sides' gradients and optimiser steps with an FP64 reference."),
    Flag("--steps", "steps", "N", help="With --backward: the optimiser steps to take. Default: 3."),
    Flag("--data", "dataset.path", "PATH"),
    Flag("--limit", "dataset.limit", "N",
        help="The number of images to compare on. Default: 4, or 2 with --backward."),
    PIXEL_RANGE,
    _NO_BATCHES,
    Flag("--verbose", "eval.verbose", sets=True, help="List every layer or parameter."),
)
TRAINING = (
    Flag("--epochs", "training.epochs", "N", help="Passes over the training images. Default: 100."),
    replace(BATCH_SIZE, help="Images per forward pass, in each process. Default: 8."),
    Flag("--accumulate", "training.gradient_accumulation", "N"),
    Flag("--optimizer", "training.optimizer"),
    Flag("--lr", "training.initial_lr", "LR"),
    Flag("--freeze", "training.frozen", "MODULES"),
    Flag("--auto-anchors", "training.auto_anchors", sets=True),
    Flag("--resume", "resume", "RUN", help="Resume the interrupted training in this folder."),
    *(flag for flag in JOB if flag.key in ("show_config", "print_summary")),
)
START = (
    *(flag for flag in MODEL_FLAGS if flag.name not in ("--weights", "--class-name-path")),
    Flag("--weights", "model.weights", "FILE",
        help="The checkpoint to fine-tune, or Darknet's pretrained layers (*.conv.N)."),
    Flag("--from-scratch", "model.weights", sets="seeded",
        help="Start from random weights, even if the config's own weights are available."),
    Flag("--class-name-path", "model.class_name_path", "FILE",
        help="The classes to learn. Default: those that the dataset names."),
    Flag("--resize", "inference.resize"),
)
VALIDATION = tuple(flag for flag in DETECTION_FLAGS if flag.aliases)
TRAINING_DATA = (
    Flag("--data", "dataset.path", "PATH",
        help="A dataset in any format, or `generated`. Its train split is used for training, and "
        "its validation split for AP. If it has no splits, a tenth is held out for validation."),
    Flag("--train-data", "training.data", "PATH", help="Train on this dataset instead."),
    Flag("--split", "dataset.split", "NAME", help="The split to validate on."),
    Flag("--limit", "dataset.limit", "N", help="Use a reproducible sample of N images per split."),
    Flag("--class-map", "dataset.class_map", "PAIRS"),
    Flag("--skip-bad", "dataset.skip_bad", sets=True,
        help="Leave out unreadable images and objects of unknown classes, instead of stopping."),
    PIXEL_RANGE,
    Flag("--num-workers", "system.num_workers", "N"),
    Flag("--no-eval", "eval.metrics", sets=False,
        help="Do not validate. The last epoch then counts as the best."),
)
TRAINING_RUNTIME = (
    Flag("--runtime", "system.runtime", "eager|compile",
        help="compile (torch.compile) takes minutes for each input size, and then trains faster."),
    Flag("--precision", "model.precision", "fp32|mixed|bf16",
        help="Default: mixed (FP16 with loss scaling) on CUDA, otherwise fp32."),
    *(flag for flag in RUNTIME_FLAGS if flag.key in ("system.device", "system.threads")),
)
_OF_AVERAGE = "--config", "--class-name-path", "--image-size"
AVERAGE = (
    Flag("--output", "output", "FILE", help="The .safetensors file to write."),
    Flag("--force", "force", sets=True, help="Replace that file if it exists."),
    Flag("--decay", "decay", "FRACTION",
        help="Each checkpoint's weight as a fraction of the next one's. Default: 1, equal "
        "weights."),
    *(flag for flag in MODEL_FLAGS if flag.name in _OF_AVERAGE),
)
# fmt: on

# What each command's --help shows. Keep the whole help within one screen.
COMMON_MEASURE = """
  --config FILE       A YAML config, the name of a bundled one, or a Darknet cfg.
  --weights FILE      The weights for that config.
  --download          Download published weights or COCO val2017, if they are missing.
  --data PATH         A COCO, YOLO or VOC dataset: its folder, JSON file or data.yaml.
  --limit N           Use a reproducible random sample of N images.
  --reference MODEL   Without labels: measure agreement with this model on images or video.
  --corrupt NAME      Measure under a bad condition: dark, blur, noise or jpeg.
  --imgsz SIZE        The input size: 640, or WIDTHxHEIGHT.
  --classes NAMES     Detect and score only these, such as person,car.
  --tile SIZE         For large images: detect in tiles of this size, such as 640.
  --batch-size N      Images per batch. Default: 1.
  --runtime NAME      auto, native, eager, compile, onnxruntime, openvino or litert.
  --precision NAME    auto, fp32, fp16, mixed, bf16, int16 or int8.
  --threads N         CPU threads. Default: one per physical core.
  --benchmark         Measure only latency, for a minute. No dataset is needed.
  --with-accuracy     With --benchmark: also compute AP.
  --min-precision P   Choose the confidence threshold that reaches this precision.
  --output DIR        The folder for the results. Default: a new folder under runs/.
  --resume RUN        Resume the interrupted run in this folder.
  --verbose           Also print the metrics of each class.
"""
COMMON_DETECT = """
  --weights FILE   An ONNX file, a checkpoint or Darknet weights.
  --config FILE    A YAML config, such as a run's config.yaml, or a Darknet cfg.
  --model NAME     A library's detector: hf:NAME or torchvision:NAME.
  --classes NAMES  Detect only these, such as person,car.
  --conf T         The confidence threshold.
  --iou T          The IoU threshold of non-maximum suppression (NMS).
  --imgsz SIZE     The input size: 640, or WIDTHxHEIGHT.
  --tile SIZE      For large images: detect in tiles of this size, such as 640.
  --runtime NAME   auto, native, eager, compile, onnxruntime, openvino or litert.
  --output DIR     The folder for the results. Default: a new folder under runs/.
"""
COMMON_SCORE = """
  --data PATH           A COCO, YOLO or VOC dataset: its folder, JSON file or data.yaml.
  --split NAME          The dataset's split. Default: the validation split.
  --box-format NAME     The results' boxes: auto, xywh, xyxy, cxcywh or yxyx.
  --category-ids NAME   The results' classes: auto, ids, from-0, from-1, coco, coco-80 or names.
  --min-precision P     Choose the confidence threshold that reaches this precision.
  --min-recall R        Choose the confidence threshold that reaches this recall.
  --min-ap AP           Fail with exit status 1 if AP is lower.
  --output DIR          The folder for the results. Default: a new folder under runs/.
  --verbose             Also print the metrics of each class.
"""
COMMON_SWEEP = """
  --models MODEL...    Model files, configs, hf:NAME or torchvision:NAME.
  --weights FILE       One model, for a FILE that varies only its settings.
  --data PATH          A COCO, YOLO or VOC dataset: its folder, JSON file or data.yaml.
  --limit N            Use a reproducible random sample of N images.
  --corrupt NAME:1-5   Draw AP against the severity of dark, blur, noise or jpeg.
  --seconds S          Time each case for this long. Default: 60.
  --under-ms MS        Recommend only a case whose p90 latency is within this.
  --min-ap AP          Recommend the fastest case with at least this AP.
  --keep-ap FRACTION   Recommend the fastest case with this fraction of the best AP.
  --output DIR         The sweep's folder. Give it again to resume, or to add models.
  --retry              Also rerun the cases that failed before.
"""
COMMON_TUNE = """
  --data PATH          Labelled images like those that it will meet.
  --reference MODEL    Without labels: keep agreement with this model on images or video.
  --classes NAMES      Detect only these, such as person,car.
  --fps N              At least this many frames a second (p90). Or --under-ms MS.
  --min-precision P    At least this precision on new images, such as 0.9.
  --min-recall R       At least this recall on new images.
  --min-ap AP          At least this AP.
  --keep-ap FRACTION   At least this fraction of the best AP, such as 95%.
  --minutes N          The time for the whole job. Default: 10.
  --threads N          The CPU threads that it may use. Default: one per physical core.
  --calibration DIR    Other images, on which int8 is calibrated. Default: the train split.
  --output DIR         The folder for deploy.onnx. Give it again to resume.
"""
COMMON_COMPARE = """
  --format NAME             text, json, markdown or html.
  --max-ap-drop AP          Fail with exit status 1 if AP fell by more. 0.01 is one point.
  --max-slowdown FRACTION   Fail if the median latency grew significantly, and by more.
  --min-ap AP               Fail if B's AP is lower.
  --max-p90-ms MS           Fail if B's p90 latency is higher.
"""
COMMON_REPORT = """
  --output FILE        The HTML file to write.
  --force              Replace that file if it exists.
  --under-ms MS        Recommend only a case whose p90 latency is within this.
  --min-ap AP          Recommend the fastest case with at least this AP.
  --keep-ap FRACTION   Recommend the fastest case with this fraction of the best AP.
"""
COMMON_ALIGN = """
  --data PATH          The images to compare on.
  --runtime NAME       The runtime to check: native, eager, compile, onnxruntime or openvino.
  --precision NAME     The precision to check: fp32, fp16, mixed, bf16, int16 or int8.
  --against SETTINGS   Settings of the reference, such as runtime=native,fused=false.
  --tolerance T        The largest relative error that passes. Default: by precision.
  --backward           Compare gradients and optimiser steps with an FP64 reference.
  --verbose            List every layer or parameter.
"""
COMMON_EXPORT = """
  --output FILE       The file to write: .onnx, .safetensors, or .weights for Darknet.
  --weights FILE      Instead of MODEL: a checkpoint, an ONNX file or Darknet weights.
  --config FILE       A YAML config, or a Darknet cfg.
  --imgsz SIZE        The input size: 640, or WIDTHxHEIGHT.
  --classes NAMES     For ONNX: keep only these, such as person,car.
  --conf T            For ONNX: the confidence threshold to build in.
  --iou T             For ONNX: the IoU threshold of its NMS.
  --outputs NAME      For ONNX: nms for final detections, decoded or raw.
  --input NAME        For ONNX: float32, or uint8 or uint8-bgr for a camera's bytes.
  --dynamic-batch     For ONNX: accept any batch size.
  --precision NAME    For ONNX: fp32, int16, or int8 with --calibration DIR.
  --force             Replace existing files.
"""
COMMON_TRAIN = """
  --data PATH        A COCO, YOLO or VOC dataset. Without splits, a tenth is held out.
  --weights FILE     The checkpoint to fine-tune, or Darknet's pretrained layers (*.conv.N).
  --config FILE      A YAML config, the name of a bundled one, or a Darknet cfg.
  --from-scratch     Start from random weights.
  --imgsz SIZE       The input size: 640, or WIDTHxHEIGHT.
  --epochs N         Passes over the training images. Default: 100.
  --batch-size N     Images per forward pass, in each process. Default: 8.
  --optimizer NAME   sgd or adamw.
  --lr LR            The learning rate. Default: 0.01 for SGD, and 0.001 for AdamW.
  --auto-anchors     Fit the anchors to the training boxes first.
  --output DIR       The folder for the results. Default: a new folder under runs/.
  --resume RUN       Resume the interrupted training in this folder.
"""
COMMON_AVERAGE = """
  --output FILE      The .safetensors file to write.
  --decay FRACTION   Each checkpoint's weight as a fraction of the next one's. Default: 1.
  --config FILE      The cfg, for Darknet weights.
  --force            Replace the file if it exists.
"""
