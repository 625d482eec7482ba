"""Saves every architecture of the `ultralytics` or `yolov5` package, with its own outputs.

Run it in an environment that has that package, which is no dependency of ours. Then compare with
`ultralytics_files.py FOLDER`. The weights are random.
"""

import argparse
import copy
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

os.environ["YOLO_OFFLINE"] = "true"  # or importing it connects to its makers
CLASSES, SIZE = 7, (256, 384)  # a multiple of P7's stride, and not square
_NOT_PLAIN = "world|yoloe|rtdetr|anchors|-cls|-obb|-sem|-depth"


def architectures(package: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each description in the package, at each of its scales."""
    for path in sorted(Path(import_module(package).__file__).parent.rglob("yolo*.yaml")):
        try:
            description = yaml.safe_load(path.read_text())
        except yaml.YAMLError:  # as one is in yolov5 6.0
            continue
        if "backbone" in description and not re.search(_NOT_PLAIN, path.stem):
            for scale in description.get("scales", [""]):
                name = f"{path.stem}@{scale}".rstrip("@")
                yield name, copy.deepcopy(description) | {"scale": scale, "nc": CLASSES}


def built(package: str, description: dict[str, Any]) -> torch.nn.Module:
    """Builds a network in which every layer has an effect on the outputs."""
    if package == "yolov5":
        network = import_module("yolov5.models.yolo").Model(description)
    else:
        tasks, head = import_module("ultralytics.nn.tasks"), description["head"][-1][2]
        kind = next((x for x in ("Segment", "Pose") if x in head), "Detection")
        name = {"Segment": "Segmentation"}.get(kind, kind) + "Model"
        network = getattr(tasks, name)(description, verbose=False)
    norms = [x for x in network.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:  # small scales keep a deep network from amplifying its rounding errors
            norm.weight.uniform_(0.3, 0.7)
            norm.bias.normal_(0.5, 0.3)
            norm.momentum = 1.0
        for name, parameter in network.named_parameters():
            if name.endswith("gamma"):
                parameter.uniform_(0.2, 1)
        network.train()(torch.rand(2, 3, *SIZE))
    return network.eval().half().float()


@torch.no_grad()
def outputs(network: torch.nn.Module, images: torch.Tensor) -> dict[str, np.ndarray]:
    """Returns every box of each head, under its value of --head, and any end-to-end detections."""

    def run() -> np.ndarray:
        output = network(images)
        while not isinstance(output, torch.Tensor):
            output = output[0]
        return output.numpy()

    if getattr(network.model[-1], "one2one_cv2", None) is None:
        return {"auto": run()}
    with suppress(AttributeError):  # only later releases have the switch
        network.model[-1].end2end = True
    found = {"detections": run()}
    network = copy.deepcopy(network)
    head = network.model[-1]
    head.__class__ = type("Dense", (type(head),), {"end2end": False})
    vars(head).pop("end2end", None)
    found["one-to-many"] = run()
    head.cv2, head.cv3 = head.one2one_cv2, head.one2one_cv3
    return found | {"auto": run()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=("ultralytics", "yolov5"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the names")
    parser.add_argument("--fused", action="store_true", help="fuse the batch norms before saving")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, description in architectures(args.package):
        if not re.search(args.only, name):
            continue
        torch.manual_seed(0)
        network, images = built(args.package, description), torch.rand(1, 3, *SIZE)
        expected = outputs(network, images)
        saved = network.fuse() if args.fused else network.half()
        if args.fused:  # most releases then drop this head
            expected.pop("one-to-many", None)
        torch.save({"model": saved}, args.folder / f"{name}.pt")
        np.savez(args.folder / f"{name}.npz", images=images.numpy(), **expected)
        print(name, flush=True)


if __name__ == "__main__":
    main()
