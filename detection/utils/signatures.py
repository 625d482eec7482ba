"""Recognising by their content the files that yolometer writes, in this or an earlier release."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

PLOT = "[0-9][0-9][0-9][0-9][0-9]*_*.jpg"
DEPLOYED = "deploy.onnx"  # where the command that a run prints exports to
_SCHEMA = rb'\A\{\s*"schema": ?\d+,\s*'
# Nobody edits these, and a damaged one must be replaceable, so the manifest has no digest of them.
_INTERNAL = {
    "result.json": _SCHEMA + rb'("label": [^\n]*\s*)?"created": "',
    "journal.jsonl": rb'\A\[\d+,\{"version":\d+,"identity":',
    "matches.npz": rb"\APK.{28}version\.npy",
    "analysis.json": _SCHEMA + rb'"threshold":',
    "review.json": _SCHEMA + rb'"threshold":',
    "slices.json": _SCHEMA + rb'"threshold":',
    "gallery.json": _SCHEMA + rb'"threshold":',
    "history.json": _SCHEMA + rb'"epochs": \[',
    "sweep.json": _SCHEMA + rb'"title": "Sweep: ',
}
_SIGNATURES = _INTERNAL | {
    "config.yaml": rb"\Aschema: 1\s+system:",
    "detections.json": rb'\A\[(\]|\{"image_id":[^ ].*?,"category_id":[^ ].*?,"bbox":\[)',
    "report.html": rb"\A<!doctype html>.* \xc2\xb7 yolometer</title>",
    "classes.csv": rb"\Aclass,objects,ap,ap50,precision,recall,f1,threshold\r?\n",
    "images.csv": rb"\Aimage_id,file_name,objects,true_positives,[a-z_,]*,threshold\r?\n",
    "suspected_labels.csv": rb"\Aimage_id,file_name,kind,x1,[a-z_,12]*,confidence\r?\n",
    "slices.csv": rb"\Aby,name,images,objects,ap,[a-z_,]*\r?\n",
    "sweep.csv": rb"\Acase,frontier,ap,ap50,",
    "sweep.md": rb"(\A|\n)\| Case +\| +\| +AP \|",
    "*.safetensors": rb'\A.{8}\{"__metadata__":\{("format":"pt",)?"yolometer',
    DEPLOYED: rb"\A\x08.\x12\tyolometer",
    "trace.json": rb'\A\{"traceEvents": \[\{"name": "run 0"',
    "layers.txt": rb"\ALayer +Kind +ms +% +GFLOP",
    "layers.csv": rb"\ALayer,Kind,ms,%,GFLOP",
    "mlperf_log_*": rb"\A(:::MLLOG|=+\s+MLPerf|\[\s*\]|\{ ?\"traceEvents\")",
    "events.out.tfevents.*": rb"config/text_summary.*system\.seed",
    # Release 0.1.0 wrote no comment, so OpenCV's quantisation table has to do.
    PLOT: rb"\A\xff\xd8.{18}(\xff\xfe..Drawn by yolometer|\xff\xdb\x00C\x00\x02\x01\x01\x01\x01)",
}
_RUN = (
    "result.json", "journal.jsonl", "config.yaml", "detections.json", "matches.npz",
    "analysis.json", "review.json", "report.html", "classes.csv", "images.csv",
    "suspected_labels.csv", "slices.json", "slices.csv", "gallery.json", DEPLOYED,
    f"plots/{PLOT}", "loadgen/**/mlperf_log_*", "tensorboard/events.out.tfevents.*",
)  # fmt: skip
_CHECKPOINTS = ("best.safetensors", "last.safetensors", "epoch[0-9][0-9][0-9][0-9].safetensors")
# A user may have copied a checkpoint or a report anywhere. It only counts beside the first file.
_BESIDE = {
    "result.json": _RUN,
    "journal.jsonl": _RUN,
    "history.json": ("history.json", *_CHECKPOINTS, *_RUN),
    "sweep.json": ("sweep.json", "sweep.csv", "sweep.md", "report.html"),
    "trace.json": ("trace.json", "layers.txt", "layers.csv"),
}
_HEAD_BYTES = 1 << 14


def is_internal(name: str) -> bool:
    """Tells the files that only yolometer reads."""
    return name in _INTERNAL


def has_signature(path: Path) -> bool:
    """Tells whether a file begins as yolometer's files of that name do."""
    patterns = (pattern for name, pattern in _SIGNATURES.items() if fnmatchcase(path.name, name))
    if not (pattern := next(patterns, None)) or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(pattern, file.read(_HEAD_BYTES), re.DOTALL))


def files_of_earlier_release(folder: Path) -> list[str]:
    """Lists yolometer's files in a folder that has no manifest."""
    globs = [x for first, group in _BESIDE.items() if has_signature(folder / first) for x in group]
    paths = (path for glob in dict.fromkeys(globs) for path in sorted(folder.glob(glob)))
    found = [path for path in paths if has_signature(path)]
    found += [path for path in sorted(folder.glob(PLOT)) if _has_comment(path)]  # of --plot-dir
    return [path.relative_to(folder).as_posix() for path in found if not _was_scored(path)]


def _was_scored(path: Path) -> bool:
    """Tells the user's own results file, which `score` leaves in place."""
    record = path.with_name("result.json")
    entry = f'"path": {json.dumps(str(path.absolute()))}'.encode()
    return path.name == "detections.json" and record.is_file() and entry in record.read_bytes()


def _has_comment(path: Path) -> bool:
    with path.open("rb") as file:
        return b"Drawn by yolometer" in file.read(64)
