"""The groups of flags that the commands are put together from."""

from dataclasses import replace

from detection.cli.arguments import INT8_FLAGS, MODEL_FLAGS, RUNTIME_FLAGS, Flag

# fmt: off
BATCH_SIZE = Flag("--micro-batch-size", "model.micro_batch_size", "N", aliases=("--batch-size",))
JOB = (
    Flag("--benchmark", "model.mode", sets="test_inference",
        help="Measure latency alone, carefully: warm up, then run for about a minute."),
    Flag("--resume", "resume", "RUN", help="Go on with the stopped run in this folder."),
    Flag("--no-eval", "eval.metrics", sets=False, help="Detect and time, but do not score."),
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
        help="Measure N batches, or a scenario's N queries, however long they take."),
    Flag("--with-accuracy", "benchmark.accuracy", sets=True),
    Flag("--scenario", "benchmark.scenario", "NAME",
        help="Let MLCommons' LoadGen issue the queries: single-stream, multi-stream, offline or "
        "server."),
    Flag("--rate", "benchmark.rate", "N"),
    Flag("--latency-bound-ms", "benchmark.latency_bound_ms", "MS"),
    Flag("--streams", "benchmark.streams", "N"),
)
BASELINE = Flag("--baseline", "baseline", "RUN", help="An earlier run to compare with.")
AP_GATES = (
    Flag("--min-ap", "min_ap", "AP", help="Fail below this AP, as 0.35 or 35%."),
    Flag("--max-ap-drop", "max_ap_drop", "AP",
        help="Fail if AP is more than this below the baseline's: 0.01 and 1% are one point."),
)
SPEED_GATES = (
    Flag("--max-p90-ms", "max_p90_ms", "MS", help="Fail above this total latency at p90."),
    Flag("--max-slowdown", "max_slowdown", "SHARE",
        help="Fail if the median time per image is more than this above the baseline's, as 10% "
        "or 1.1x."),
)
GATES_TITLE = "gates, which end with exit status 1"
TRACKER = (
    Flag("--wandb", "wandb", sets=True,
        help="Log config, figures and pictures to Weights & Biases."),
    Flag("--tensorboard", "tensorboard", sets=True,
        help="Log them for TensorBoard, in the run's folder."),
)
REPORT = (
    Flag("--no-report", "report.html", sets=False, help="Do not write report.html."),
    *TRACKER,
)
QUESTION = (
    Flag("--under-ms", "under_ms", "MS",
        help="Recommend the most accurate case whose latency at p90 is within this."),
    Flag("--min-ap", "min_ap", "AP", help="Recommend the fastest case with this AP or more."),
    Flag("--keep-ap", "keep_ap", "FRACTION",
        help="Recommend the fastest case that keeps this fraction of the best AP. Default: 99%, "
        "or an AP that is tied with the best."),
)
SWEEP = (
    Flag("--output", "output", "DIR",
        help="The sweep's folder. Cases that are there already are not run again. "
        "Default: a new one under runs/."),
    Flag("--time-limit", "time_limit", "S", help="Seconds that a case may take. Default: 14400."),
    Flag("--retry", "retry", sets=True, help="Run the cases that failed before again."),
    Flag("--no-eval", "eval.metrics", sets=False, help="Time the cases, but do not score them."),
)
DATA = (
    Flag("--data", "dataset.path", "PATH"),
    Flag("--split", "dataset.split", "NAME"),
    Flag("--limit", "dataset.limit", "N"),
    Flag("--skip-bad", "dataset.skip_bad", sets=True),
    Flag("--eval-max-detections", "eval.max_detections", "N"),
)
THRESHOLD = (
    Flag("--min-precision", "eval.min_precision", "P"),
    Flag("--min-recall", "eval.min_recall", "R"),
)
THRESHOLD_TITLE = "the confidence threshold to deploy, which by default has the best F1"
RESULT_IDS = (
    Flag("--image-ids", "image_ids", "auto|ids|names",
        help="Whether the results name images by the dataset's ids or by file name."),
    Flag("--category-ids", "category_ids", "auto|ids|from-0|from-1|coco|coco-80|names",
        help="Whether their category_id is the dataset's id, a class number, COCO's id or a name."),
)
LOADING = (
    Flag("--class-map", "dataset.class_map", "PAIRS"),
    BATCH_SIZE,
    Flag("--num-workers", "system.num_workers", "N"),
)
OUTPUT = (
    Flag("--output", "output", "DIR", help="The run's folder. Default: a new one under runs/."),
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
    Flag("--output", "output", "DIR", help="Where results go. Default: a new folder under runs/."),
    Flag("--threshold", "inference.plot_threshold", "T",
        help="Lowest score that is drawn and listed. Default: 0.25."),
    Flag("--plot-threshold", "inference.plot_threshold", "T", help="The same as --threshold."),
)
EXPORT = (
    Flag("--output", "output", "FILE",
        help="Its extension sets the format: .onnx, .safetensors, or .weights for Darknet, "
        "with a .cfg and a .names beside it."),
    Flag("--force", "force", sets=True, help="Replace existing files."),
    Flag("--no-fuse", "model.fuse_batch_norm", sets=False,
        help="Keep batch norms apart from their convolutions."),
)
ONNX = (
    Flag("--dynamic-batch", "dynamic_batch", sets=True, help="Accept any batch size."),
    Flag("--dynamic-size", "dynamic_size", sets=True,
        help="Accept any height and width that are multiples of the coarsest stride."),
    BATCH_SIZE,
    Flag("--precision", "model.precision", "fp32|int8", help="Number format of the network."),
    *INT8_FLAGS,
)
ALIGN = (
    Flag("--against", "against", "SETTINGS",
        help="How the other side differs from eager in FP32 on the CPU, or for an ONNX file from "
        "ONNX Runtime on the CPU: pairs such as runtime=native,fused=false. Also precision, "
        "device, provider, weights, config, model, family, recomputation or any config key."),
    Flag("--tolerance", "tolerance", "T",
        help="The largest relative error that passes. Default: what the precision explains."),
    Flag("--backward", "backward", sets=True,
        help="Compare both sides' gradients and optimiser steps with double precision."),
    Flag("--steps", "steps", "N", help="With --backward: optimiser steps. Default: 3."),
    Flag("--data", "dataset.path", "PATH"),
    Flag("--limit", "dataset.limit", "N", help="Images to compare on. Default: 4; backward, 2."),
    Flag("--verbose", "eval.verbose", sets=True, help="List every layer or parameter."),
)
TRAINING = (
    Flag("--epochs", "training.epochs", "N", help="Passes over the images. Default: 100."),
    replace(BATCH_SIZE, help="Images that a rank runs at once. Default: 8."),
    Flag("--accumulate", "training.gradient_accumulation", "N"),
    Flag("--optimizer", "training.optimizer"),
    Flag("--lr", "training.initial_lr", "RATE"),
    Flag("--freeze", "training.frozen", "MODULES"),
    Flag("--auto-anchors", "training.auto_anchors", sets=True),
    Flag("--resume", "resume", "RUN", help="Go on with the stopped training in this folder."),
    *(each for each in JOB if each.key in ("show_config", "print_summary")),
)
START = (
    *(each for each in MODEL_FLAGS if each.name not in ("--weights", "--class-name-path")),
    Flag("--weights", "model.weights", "FILE", help="Any checkpoint to start from, or a *.conv.N."),
    Flag("--from-scratch", "model.weights", sets="seeded",
        help="Start from random weights, even if the config's own are at hand."),
    Flag("--class-name-path", "model.class_name_path", "FILE",
        help="The classes to learn. Default: those that the dataset names."),
    Flag("--resize", "inference.resize"),
)
TRAINING_DATA = (
    Flag("--data", "dataset.path", "PATH",
        help="A dataset in any format, or `generated`. Its train split is trained on, and its "
        "validation split scored. Without splits, a tenth is held out."),
    Flag("--train-data", "training.data", "PATH", help="Train on this dataset instead."),
    Flag("--split", "dataset.split", "NAME", help="The split to validate on."),
    Flag("--limit", "dataset.limit", "N", help="Use a seeded sample of N images of each."),
    Flag("--class-map", "dataset.class_map", "PAIRS"),
    Flag("--skip-bad", "dataset.skip_bad", sets=True,
        help="Leave out unreadable images and objects of unknown classes, instead of stopping."),
    Flag("--num-workers", "system.num_workers", "N"),
    Flag("--no-eval", "eval.metrics", sets=False, help="Do not validate. The best is the last."),
)
TRAINING_RUNTIME = (
    Flag("--runtime", "system.runtime", "eager|compile",
        help="compile takes minutes for each input size, and then trains faster."),
    Flag("--precision", "model.precision", "fp32|mixed|bf16",
        help="Default: mixed on CUDA, and else single."),
    *(each for each in RUNTIME_FLAGS if each.key in ("system.device", "system.threads")),
)
AVERAGE = (
    Flag("--output", "output", "FILE", help="The .safetensors file to write."),
    Flag("--force", "force", sets=True, help="Replace that file if it exists."),
    Flag("--decay", "decay", "SHARE",
        help="Each checkpoint counts this share of the next. Default: 1, which is evenly."),
    *(each for each in MODEL_FLAGS if each.name in ("--config", "--class-name-path")),
)
# fmt: on
