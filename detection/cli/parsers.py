"""Each command's flags and help. Nothing here imports torch, so --help is immediate."""

from detection import __version__
from detection.cli.arguments import DETECTION_FLAGS, MODEL_FLAGS, RUNTIME_FLAGS, CommandParser, Flag

# fmt: off
_JOB_FLAGS = (
    Flag("--benchmark", "model.mode", sets="test_inference",
        help="Measure latency alone, carefully: warm up, then run for about a minute."),
    Flag("--iterations", "benchmark.iterations", "N",
        help="With --benchmark: measure N batches, however long they take."),
    Flag("--no-eval", "eval.metrics", sets=False, help="Detect and time, but do not score."),
    Flag("--show-config", "show_config", sets=True, help="Print the merged config and stop."),
    Flag("--print-summary", "print_summary", sets=True,
        help="Print the layers, their shapes, parameters and FLOPs, and stop."),
)
_DATA_FLAGS = (
    Flag("--data", "dataset.path", "PATH"),
    Flag("--limit", "dataset.limit", "N"),
    Flag("--micro-batch-size", "model.micro_batch_size", "N"),
    Flag("--num-workers", "system.num_workers", "N"),
)
_OUTPUT_FLAGS = (
    Flag("--output", "output", "DIR", help="The run's folder. Default: a new one under runs/."),
    Flag("--verbose", "eval.verbose", sets=True),
    Flag("--plot-output", "inference.plot_output", sets=True),
    Flag("--plot-step", "inference.plot_step", "N"),
    Flag("--plot-dir", "inference.plot_dir", "DIR"),
    Flag("--plot-threshold", "inference.plot_threshold", "T"),
)
# fmt: on


def measure_parser() -> CommandParser:
    parser = CommandParser(
        "yolometer",
        "[flags] [KEY VALUE ...]",
        "Measure a YOLOv4-family detector's COCO accuracy and its latency on this machine.\n"
        "Any config key can be set after the flags; --show-config lists them.",
        """examples:
  yolometer --config yolov4_p5.yaml --weights yolov4-p5.weights --data coco
  yolometer --config yolov4_p5.yaml --benchmark
  yolometer --config net.cfg --weights net.weights --data val.json model.image_size 416""",
    )
    parser.add_argument("--version", action="version", version=f"yolometer {__version__}")
    parser.add_flags("job", _JOB_FLAGS)
    parser.add_flags("model", MODEL_FLAGS)
    parser.add_flags("data", _DATA_FLAGS)
    parser.add_flags("runtime", RUNTIME_FLAGS)
    parser.add_flags("detection", DETECTION_FLAGS)
    parser.add_flags("output", _OUTPUT_FLAGS)
    return parser
