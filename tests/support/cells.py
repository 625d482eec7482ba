"""A detector of coloured cells in any exporter's conventions, and images on which it is perfect.

Unlike the planted stand-ins, it looks at its input: fed or read wrongly, it loses objects.
"""

import json
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional

from tests.support import onnx_graphs as graphs

SIDE, NAMES = 64, ["red", "green"]
SIGNED = {"author": "Ultralytics", "task": "detect", "stride": 32, "names": NAMES}
_LEVELS = [np.indices((SIDE // x,) * 2).reshape(2, -1).T[:, ::-1] * x + x / 2 for x in (8, 16, 32)]
_SIZES = np.repeat([8, 16, 32], list(map(len, _LEVELS)))[:, None].repeat(2, axis=1)
BOXES = torch.tensor(np.hstack([np.concatenate(_LEVELS), _SIZES]), dtype=torch.float32)


def logits(rgb):
    """(batch, cells, 2), from RGB in 0 to 1. Only a whole 16 x 16 cell of the colour is an object."""
    cells = functional.avg_pool2d(rgb, 16).flatten(2).transpose(1, 2)
    colours = torch.tensor([[0.8, 0.2, 0.1], [0.2, 0.8, 0.1]])
    middle = 3 - 40 * (cells[:, :, None] - colours).abs().sum(-1).clamp(max=0.3)
    nothing = middle[:, :1] * 0 - 9
    return torch.cat([nothing.expand(-1, 64, -1), middle, nothing.expand(-1, 4, -1)], dim=1)


def corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def as_ultralytics(boxes, scores):
    return torch.cat([boxes, scores.sigmoid()], dim=-1).transpose(1, 2)


def listed(order, offset=0, encode=corners):
    """The best 10 pairs, with a letter of `order` for the box, the score and the class."""

    def outputs(boxes, scores):
        boxes, scores, labels = graphs.best_pairs(encode(boxes), scores.sigmoid(), 10)
        parts = {"b": boxes, "s": scores[..., None], "c": labels[..., None].float() + offset}
        return torch.cat([parts[letter] for letter in order], dim=-1)

    return outputs


def hidden(function):
    """Puts a step behind a convolution, where the graph does not show it as preprocessing."""
    return lambda x: function(functional.conv2d(x, torch.eye(3)[..., None, None]))


def write(path, to_rgb=lambda x: x, outputs=as_ultralytics, example=None, metadata=SIGNED):
    """`to_rgb` leads from its input to what the network inside wants."""

    def network(images):
        scores = logits(to_rgb(images))
        return outputs(BOXES + scores[..., :1] * 0, scores)

    example = torch.ones(1, 3, SIDE, SIDE) if example is None else example
    return graphs.export(path, network, {"images": example}, None, metadata=metadata)


def write_dataset(folder="cells", images=40, names=NAMES):
    """Returns the annotations of square images, each with a few cells of either colour."""
    (folder := Path(folder)).mkdir()
    random, entries, objects = np.random.default_rng(0), [], []
    for number in range(images):
        image = np.full((SIDE, SIDE, 3), 60, np.uint8)
        for index, cell in enumerate(random.permutation(16)[: random.integers(2, 5)].tolist()):
            x, y, label = cell % 4 * 16, cell // 4 * 16, index % 2
            image[y : y + 16, x : x + 16] = [(204, 51, 26), (51, 204, 26)][label]
            box = dict(bbox=[x, y, 16, 16], area=256, iscrowd=0, category_id=label + 1)
            objects.append(dict(id=len(objects) + 1, image_id=number, **box))
        cv2.imwrite(folder / f"{number}.png", image[..., ::-1])
        entries.append(dict(id=number, file_name=f"{number}.png", width=SIDE, height=SIDE))
    categories = [dict(id=number + 1, name=name) for number, name in enumerate(names)]
    content = dict(images=entries, annotations=objects, categories=categories)
    (path := folder / "labels.json").write_text(json.dumps(content))
    return path
