"""Small YOLOs with random weights, which torch runs at any size and exports at a fixed one.

Each decodes its own head in its family's way, so it is an answer that shares no code with ours.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert

from tests.support.onnx_graphs import export

CLASSES, STRIDES, SIDE = 3, (8, 16, 32), 128
ANCHORS = torch.arange(18.0).reshape(3, 3, 2) * 3.5 + 7
FAMILIES = {
    "dfl": "ultralytics", "end2end": "ultralytics-end2end", "anchors": "yolov5",
    "darknet": "yolov5", "yolox": "yolox", "yolox-decoded": "yolox-decoded",
}  # fmt: skip


def conv(inputs, outputs, size=1, stride=1, groups=1, activation=nn.SiLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, activation())


def last(inputs, outputs):
    return conv(inputs, outputs, activation=nn.Identity)


class Attention(nn.Module):
    """YOLO11's, or with areas YOLO12's. At 128, a head has as many channels as the map has pixels."""

    def __init__(self, areas):
        super().__init__()
        self.qkv, self.areas = last(32, 96), areas

    def forward(self, x):
        batch, channels, height, width = map(int, x.shape)
        if self.areas == 1:
            q, k, v = self.qkv(x).view(batch, 2, 48, height * width).split(16, 2)
            weights = (q.transpose(-2, -1) @ k * 0.25).softmax(-1)
            return x + (v @ weights.transpose(-2, -1)).view(batch, channels, height, width)
        tokens = self.qkv(x).flatten(2).transpose(1, 2).reshape(batch * self.areas, -1, 96)
        q, k, v = tokens.view(*map(int, tokens.shape[:2]), 2, 48).permute(0, 2, 3, 1).split(16, 2)
        mixed = v @ ((q * 0.25).transpose(-2, -1) @ k).softmax(-1).transpose(-2, -1)
        mixed = mixed.permute(0, 3, 1, 2).reshape(batch, height * width, 2, 16)
        return x + mixed.reshape(batch, height, width, channels).permute(0, 3, 1, 2)


class Yolo(nn.Module):
    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind, self.bins = kind, 1 if kind == "end2end" else 16
        self.stem = nn.Sequential(conv(3, 16, 3, 2), conv(16, 32, 3, 2), conv(32, 32, 3, 2))
        self.p4 = nn.Sequential(conv(32, 32, 3, 2), Attention(4), conv(32, 32))
        self.p5 = nn.Sequential(conv(32, 32, 3, 2), Attention(1))
        self.merge = conv(64, 32)
        self.heads = nn.ModuleList(nn.ModuleList(self._branches()) for _ in STRIDES)
        self.eval().requires_grad_(False)

    def _branches(self):
        if self.kind in ("anchors", "darknet"):
            return [last(32, 3 * (5 + CLASSES))]
        classes = nn.Sequential(conv(32, 32, 3, groups=32), conv(32, 20), last(20, CLASSES))
        if self.kind.startswith("yolox"):
            return [conv(32, 24, 3), last(24, 4), last(24, 1), classes]
        boxes = conv(32, 40, 3), conv(40, 40, 3, groups=4), last(40, 4 * self.bins)
        boxes[2][0].bias.data += 12  # a trained head gives no negative distance
        return [nn.Sequential(*boxes), classes]

    def features(self, images):
        p3 = self.stem(images / 255 if self.kind.startswith("yolox") else images)
        p4 = self.p4(p3)
        larger = functional.interpolate(p4, size=[int(side) for side in p3.shape[2:]])
        return self.merge(torch.cat([larger, p3], 1)), p4, self.p5(p4)

    def rows(self, images, is_decoded=True):
        """(batch, boxes, 5 + classes): centre, size, objectness and the classes' probabilities."""
        tables = []
        for x, head, stride, anchors in zip(
            self.features(images), self.heads, STRIDES, ANCHORS, strict=True
        ):
            batch, _, height, width = map(int, x.shape)
            cells = torch.tensor(np.indices((height, width))[::-1].reshape(2, -1).T.astype("f4"))
            if len(head) == 1:
                raw = head[0](x).view(batch, 3, 5 + CLASSES, height * width).transpose(2, 3)
                y, is_v5 = raw.sigmoid(), self.kind == "anchors"
                centres = y[..., :2] * 2 - 0.5 if is_v5 else y[..., :2] * 1.1 - 0.05
                factors = (y[..., 2:4] * 2) ** 2 if is_v5 else raw[..., 2:4].exp()
                parts = (centres + cells) * stride, factors * anchors[:, None], y[..., 4:]
                tables.append(torch.cat(parts, 3).reshape(batch, -1, 5 + CLASSES))
            elif len(head) == 4:
                shared = head[0](x)
                parts = head[1](shared), head[2](shared).sigmoid(), head[3](x).sigmoid()
                y = torch.cat(parts, 1).flatten(2).transpose(1, 2)
                parts = (y[..., :2] + cells) * stride, y[..., 2:4].exp() * stride, y[..., 4:]
                tables.append(torch.cat(parts, 2) if is_decoded else y)
            else:
                sides = head[0](x).view(batch, 4, self.bins, -1).permute(0, 3, 1, 2)
                sides = (
                    sides.softmax(3) @ torch.arange(16.0) if self.bins > 1 else sides[..., 0] + 0
                )
                scores = head[1](x).flatten(2).transpose(1, 2).sigmoid()
                centres = cells + 0.5 + (sides[..., 2:] - sides[..., :2]) / 2
                boxes = torch.cat([centres, sides[..., :2] + sides[..., 2:]], 2) * stride
                tables.append(torch.cat([boxes, torch.ones_like(scores[..., :1]), scores], 2))
        return torch.cat(tables, 1)

    def forward(self, images):
        rows = self.rows(images, is_decoded=self.kind != "yolox")
        if self.kind == "dfl":
            return torch.cat([rows[..., :4], rows[..., 5:]], 2).transpose(1, 2)
        if self.kind != "end2end":
            return rows
        scores, best = rows[..., 5:].flatten(1).topk(40)
        boxes = rows[..., :4].gather(1, (best // CLASSES)[..., None].repeat(1, 1, 4))
        parts = box_convert(boxes, "cxcywh", "xyxy"), scores[..., None], (best % CLASSES)[..., None]
        return torch.cat([part.float() for part in parts], 2)

    def write(self, path="model.onnx", change=lambda table: table, batch=1, opset=17):
        inputs = {"images": torch.zeros(batch, 3, SIDE, SIDE)}
        return export(path, lambda x: change(self(x)), inputs, ["output0"], opset=opset)

    def detections(self, image, confidence):
        """The boxes, scores and labels in an RGB image that is the network's input as it is."""
        x = torch.tensor(image).permute(2, 0, 1)[None].float()
        rows = self.rows(x.flip(1) if self.kind.startswith("yolox") else x / 255)[0]
        by_class = rows[:, 4:5] * rows[:, 5:]
        chosen, labels = (by_class > confidence).nonzero(as_tuple=True)
        boxes, scores = box_convert(rows[chosen, :4], "cxcywh", "xyxy"), by_class[chosen, labels]
        is_listed = self.kind == "end2end"
        kept = (
            scores.argsort(descending=True)[:40]
            if is_listed
            else batched_nms(boxes, scores, labels, 0.65)[:300]
        )
        limits = torch.tensor(image.shape[1::-1]).repeat(2)
        return (
            boxes[kept].clamp(min=0).minimum(limits).numpy(),
            scores[kept].numpy(),
            labels[kept].numpy(),
        )

    def threshold(self, image, count):
        """A confidence that about this many of the image's scores exceed, far from any of them."""
        x = torch.tensor(image).permute(2, 0, 1)[None].float()
        rows = self.rows(x.flip(1) if self.kind.startswith("yolox") else x / 255)[0]
        near = (rows[:, 4:5] * rows[:, 5:]).flatten().topk(count + 6).values[count - 1 :]
        gap = int((near[:-1] - near[1:]).argmax())
        return float(near[gap : gap + 2].mean())


def assert_same_detections(found, expected):
    """Equal scores may come in either order."""
    boxes, scores, labels = expected
    assert len(found) == len(scores) > 0
    is_same = np.isclose(found.boxes[:, None], boxes, rtol=1e-3, atol=0.05).all(axis=2)
    is_same &= np.isclose(found.scores[:, None], scores, atol=2e-4) & (
        found.labels[:, None] == labels
    )
    assert is_same.any(axis=0).all()
