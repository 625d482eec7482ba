"""A detector whose weights are worked out by hand, and a dataset on which it is perfect.

Its one convolution averages each 32 x 32 cell. A pure red or green cell gives a box that is
exactly that cell, so any fault between file and score shows as an AP below 1.
"""

import json
import struct
from types import SimpleNamespace

import cv2
import numpy as np

CFG = """[net]
width=128
height=128
channels=3
letter_box=1

[convolutional]
filters=7
size=32
stride=32
activation=linear

[yolo]
mask=0
anchors=32,32
classes=2
num=1
"""
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}
CATEGORY_IDS = {"green": 3, "red": 8}  # not in the model's order
# Width, height, the side of a cell in the image, and squares as (class, column, row).
IMAGES = [
    (128, 128, 32, [("red", 0, 0), ("green", 3, 1)]),
    (256, 128, 64, [("green", 1, 0), ("red", 3, 1), ("red", 0, 1)]),
    (192, 384, 96, [("red", 1, 2)]),
    (512, 512, 128, [("green", 2, 3)]),
    (128, 128, 32, []),
]


def write_square_detector(folder):
    per_colour = np.zeros((7, 3))
    per_colour[4] = 20, 20, -40  # objectness: -10 on black and on grey padding, 10 on a square
    per_colour[5] = 10, -10, 0
    per_colour[6] = -10, 10, 0
    bias = np.array([0, 0, 0, 0, -10, 0, 0])
    kernel = np.broadcast_to(per_colour[:, :, None, None] / 32**2, (7, 3, 32, 32))
    values = np.concatenate([bias, kernel.ravel()]).astype("<f4")

    paths = SimpleNamespace(
        cfg=folder / "squares.cfg",
        weights=folder / "squares.weights",
        names=folder / "squares.names",
        data=folder / "squares",
        annotations=folder / "squares" / "annotations" / "instances_val.json",
        images=folder / "squares" / "images" / "val",
    )
    paths.cfg.write_text(CFG)
    paths.weights.write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + values.tobytes())
    paths.names.write_text("red\ngreen\n")
    _write_dataset(paths)
    paths.model = ["--config", paths.cfg, "--weights", paths.weights]
    paths.words = [*paths.model, "--class-name-path", paths.names, "--data", paths.data]
    return paths


def _write_dataset(paths):
    paths.images.mkdir(parents=True)
    paths.annotations.parent.mkdir()
    images, annotations = [], []
    for number, (width, height, side, squares) in enumerate(IMAGES):
        image_id, name = 100 + 7 * number, f"{number}.png"
        image = np.zeros((height, width, 3), np.uint8)
        for colour, column, row in squares:
            x, y = column * side, row * side
            image[y : y + side, x : x + side] = COLOURS[colour]
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": CATEGORY_IDS[colour],
                "bbox": [x, y, side, side],
                "area": side * side,
                "iscrowd": 0,
            })  # fmt: skip
        cv2.imwrite(str(paths.images / name), image[:, :, ::-1])
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
    categories = [{"id": number, "name": name} for name, number in CATEGORY_IDS.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    paths.annotations.write_text(json.dumps(content))
