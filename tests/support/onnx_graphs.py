"""Small ONNX files that are laid out as each maker's exporter lays out its own.

Each is traced by torch, as the real ones are, so it has their operators and their symbolic axes.
In place of a trained network it holds planted objects, which it reports unless the image is black.
"""

import math
import warnings
from dataclasses import dataclass, replace

import cv2
import numpy as np
import onnx
import PIL.Image
import torch
from torch.nn import functional

from detection import Detector

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ANCHORS = {8: [(9, 14), (20, 31), (38, 25)], 16: [(30, 60), (62, 45), (59, 90)]}
ANCHORS |= {32: [(100, 80), (150, 190), (300, 280)], 64: [(400, 500), (600, 450), (700, 800)]}


def photo(width=300, height=172):
    """Noise, which tells filters apart. At 128 pixels, 172 becomes 73.4, which tells roundings."""
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    image[:20, :20] = 255
    return image


@dataclass(frozen=True)
class Fed:
    """What the makers feed their network, and where a point of the image lies in it."""

    tensor: np.ndarray
    scale: tuple[float, float]
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, pixels, scale, corner=(0, 0)):
        return cls(pixels.transpose(2, 0, 1).astype(np.float32), scale, corner)

    @property
    def size(self):
        return self.tensor.shape[:0:-1]

    def normalised(self, mean=MEAN, std=STD):
        return replace(
            self, tensor=(self.tensor - np.c_[[*mean]][..., None]) / np.c_[[*std]][..., None]
        )


def letterboxed(image, size=(128, 128), shrinking=cv2.INTER_LINEAR, rounding=math.ceil):
    height, width = image.shape[:2]
    ratio = min(size[0] / width, size[1] / height)
    new = [
        min(rounding(side * ratio), limit)
        for side, limit in zip((width, height), size, strict=True)
    ]
    small = cv2.resize(image, new, interpolation=shrinking if ratio < 1 else cv2.INTER_LINEAR)
    left, top = (size[0] - new[0]) // 2, (size[1] - new[1]) // 2
    borders = top, size[1] - new[1] - top, left, size[0] - new[0] - left
    padded = cv2.copyMakeBorder(small, *borders, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return Fed.of(padded / 255, (new[0] / width, new[1] / height), (left, top))


def letterboxed_by_area(image, size=(128, 128)):
    return letterboxed(image, size, cv2.INTER_AREA)


def top_left(image, size=(128, 128), is_legacy=False):
    height, width = image.shape[:2]
    ratio = min(size[0] / width, size[1] / height)
    small = cv2.resize(image, (int(width * ratio), int(height * ratio)))
    padded = np.full((size[1], size[0], 3), 114.0)
    padded[: small.shape[0], : small.shape[1]] = small
    if is_legacy:
        return Fed.of(padded / 255, (ratio, ratio)).normalised()
    return Fed.of(padded[..., ::-1], (ratio, ratio))


def stretched(image, size=(128, 128), pillow=None):
    small = PIL.Image.fromarray(image).resize(size, pillow) if pillow else cv2.resize(image, size)
    return Fed.of(np.asarray(small) / 255, (size[0] / image.shape[1], size[1] / image.shape[0]))


def antialiased(image, size=(128, 128)):
    return stretched(image, size, PIL.Image.Resampling.BILINEAR)


def untouched(image):
    return Fed.of(image / 255, (1, 1))


@dataclass(frozen=True)
class Planted:
    """Three objects in `photo`. The last is a weaker copy of the first, which any NMS removes."""

    fed: Fed
    classes: int = 3
    labels: tuple[int, ...] = (1, -1, 1)  # modulo the classes
    scores: tuple[float, ...] = (0.9, 0.7, 0.6)
    boxes: tuple = ((30, 20, 130, 100), (170, 60, 290, 160), (32, 22, 132, 102))

    @property
    def numbers(self):
        return [label % self.classes for label in self.labels]

    @property
    def corners(self):
        """In the input's pixels."""
        corners = np.array(self.boxes) * (self.fed.scale * 2) + self.fed.corner * 2
        return torch.tensor(corners, dtype=torch.float32)

    @property
    def sides(self):
        return torch.tensor(self.fed.size * 2, dtype=torch.float32)

    def rows(self, images, count):
        """Corners (B, count, 4) and class probabilities (B, count, C), with the objects last."""
        table = torch.zeros(len(self.boxes), 4 + self.classes)
        table[:, :4] = self.corners
        table[range(len(table)), [4 + label for label in self.numbers]] = torch.tensor(self.scores)
        table = torch.tensor(table.tolist())  # so that the trace holds only the result
        is_lit = (images.float().flatten(1).amax(1) / 0.9).floor().clamp(0, 1)[:, None, None]
        empty = (is_lit * 0).expand(-1, count - len(self.boxes), 4 + self.classes)
        table = torch.cat([empty, table + is_lit * 0], dim=1)
        return table[..., :4], table[..., 4:] * is_lit


def load(path, runtime="onnxruntime", **options):
    return Detector.load(weights=path, runtime=runtime, threads=1, **options)


def notices_of(detector):
    return "\n".join(detector.notices)


def assert_finds(found, planted, has_nms=True):
    """The tolerances allow for FP16."""
    count = 2 if has_nms else 3
    assert found.labels.tolist() == planted.numbers[:count]
    np.testing.assert_allclose(found.scores, planted.scores[:count], atol=1e-3)
    np.testing.assert_allclose(found.boxes, planted.boxes[:count], atol=0.1)


def cells(images, strides=(8, 16, 32)):
    return sum((images.shape[-2] // stride) * (images.shape[-1] // stride) for stride in strides)


def centres(corners):
    starts, ends = corners[..., :2], corners[..., 2:]
    return torch.cat([(starts + ends) / 2, ends - starts], dim=-1)


def logit(probabilities):
    clamped = probabilities.clamp(1e-7, 1 - 1e-7)
    return (clamped / (1 - clamped)).log()


def with_objectness(boxes, probabilities):
    """The objectness and the class probability are each the root of the score."""
    roots = probabilities.sqrt()
    return torch.cat([boxes, roots.amax(-1, keepdim=True), roots], dim=-1)


def more_columns(table, count):
    """Mask coefficients or keypoints. They would pass for probabilities, and outscore the objects."""
    return (
        torch.cat([table, (table[..., :1] * 0 + 0.95).expand(-1, -1, count)], -1)
        if count
        else table
    )


def prototypes(images):
    return functional.avg_pool2d(images[:, :1], 4).repeat(1, 32, 1, 1)


def after_sampling(images):
    """The same images, by way of deformable attention's operator."""
    grid = images[:, :2, :1, :1].permute(0, 2, 3, 1) * 0
    return images + functional.grid_sample(images, grid, align_corners=False) * 0


def best_pairs(boxes, probabilities, count=30):
    classes = int(probabilities.shape[-1])
    scores, pairs = probabilities.flatten(1).topk(count)
    rows = pairs // classes
    return boxes.gather(1, rows[..., None].repeat(1, 1, 4)), scores, pairs - rows * classes


def as_table(boxes, scores, labels):
    return torch.cat([boxes, scores[..., None], labels[..., None].float()], dim=-1)


class _Traced(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(path, function, inputs, outputs, dynamic=None, metadata=None, opset=17):
    """Traces a function or a module. `inputs` leads from names to examples."""
    module = function if isinstance(function, torch.nn.Module) else _Traced(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), path, input_names=list(inputs),
            output_names=outputs, dynamic_axes=dynamic, opset_version=opset, dynamo=False,
        )  # fmt: skip
    return with_metadata(path, metadata) if metadata else path


def with_metadata(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {k: str(x) for k, x in metadata.items() if x is not None})
    onnx.save(model, path)
    return path


def export_for(
    path, planted, function, outputs, *, name="images", batch=1, dynamic=(), half=False, **more
):
    """Exports a function of a batch of images. `dynamic` lists the input's axes that vary."""
    images = torch.ones(batch, *planted.fed.tensor.shape, dtype=torch.half if half else None)
    axes = {name: list(dynamic)} | {output: [0] for output in outputs if 0 in dynamic}
    return export(path, function, {name: images}, outputs, axes, **more)


def names_for(planted):
    return {label: f"thing {label}" for label in range(planted.classes)}


def ultralytics(
    path,
    planted,
    kind="raw",
    task="detect",
    *,
    metadata=(),
    conf=0.25,
    iou=0.7,
    limit=30,
    samples=False,
    **form,
):
    """`kind` is raw, end2end, nms, rtdetr or rtdetr-end2end. `metadata=None` drops it all."""
    from torchvision.ops import nms

    extra = {"segment": 32, "pose": 51, "obb": 1}.get(task, 0)

    def suppressed(boxes, probabilities):
        scores, labels = probabilities.max(dim=-1)
        keep = scores > conf
        boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
        keep = nms(boxes + labels[:, None] * 4096, scores, iou)[:limit]
        table = as_table(boxes[keep], scores[keep], labels[keep])
        return functional.pad(table, (0, 0, 0, limit - table.shape[0]))

    def network(images):
        is_rtdetr = kind.startswith("rtdetr")
        images = after_sampling(images) if is_rtdetr or samples else images
        boxes, probabilities = planted.rows(images, 30 if is_rtdetr else cells(images))
        if is_rtdetr:
            boxes = centres(boxes) / planted.sides
        elif task == "obb":
            boxes = boxes * (boxes * 0).cos()
        if kind == "nms":  # tracing unrolls this loop
            table = torch.stack(
                [suppressed(boxes[i], probabilities[i]) for i in range(len(images))]
            )
        elif kind.endswith("end2end"):
            table = as_table(*best_pairs(boxes, probabilities, limit))
        else:
            table = torch.cat([boxes if is_rtdetr else centres(boxes), probabilities], dim=-1)
        table = more_columns(table, extra).to(images.dtype)
        table = table.transpose(1, 2) if kind == "raw" else table
        return (table, prototypes(images)) if task == "segment" else table

    if metadata is not None:
        metadata = {
            "author": "Ultralytics", "version": "8.4.63", "stride": 32, "task": task,
            "batch": form.get("batch", 1), "imgsz": list(planted.fed.size[::-1]), "channels": 3,
            "names": names_for(planted), "args": {"nms": kind == "nms"}, "end2end": kind == "end2end",
            "kpt_shape": [17, 3] if task == "pose" else None,
        } | dict(metadata)  # fmt: skip
    outputs = ["output0", "output1"][: 1 + (task == "segment")]
    return export_for(path, planted, network, outputs, metadata=metadata, **form)


def yolov5(
    path,
    planted,
    *,
    is_signed=True,
    strides=(8, 16, 32),
    masks=False,
    heads=False,
    output="output0",
    **form,
):
    """Without metadata it is also YOLOv7's --grid. Early releases of both add the raw `heads`."""

    def network(images):
        boxes, probabilities = planted.rows(images, 3 * cells(images, strides))
        table = more_columns(with_objectness(centres(boxes), probabilities), 32 * masks)
        if planted.classes == 1 and not is_signed:  # as in YOLOv7, whose one class is untrained
            table = torch.cat([centres(boxes), probabilities, probabilities * 0 + 0.3], dim=-1)
        others = (
            [prototypes(images)] if masks else _heads(planted, images, strides) if heads else []
        )
        return table.to(images.dtype), *others

    metadata = {"stride": max(strides), "names": names_for(planted)} if is_signed else None
    return export_for(
        path,
        planted,
        network,
        [output, "output1"][: 1 + masks],
        metadata=metadata,
        opset=12,
        **form,
    )


def _heads(planted, images, strides):
    """Each object lies on another head, at its centre's cell and the anchor that is nearest."""
    width, height = planted.fed.size
    maps = [np.full((3, height // s, width // s, 5 + planted.classes), 0.0) for s in strides]
    objects = zip(centres(planted.corners).tolist(), planted.scores, planted.numbers, strict=True)
    for index, ((x, y, *size), score, label) in enumerate(objects):
        stride, anchor = strides[index], (2, 1, 0)[index]
        cell = maps[index][anchor, int(y / stride), int(x / stride)]
        cell[:2] = (np.array([x, y]) / stride % 1 + 0.5) / 2
        cell[2:4] = np.sqrt(np.array(size) / ANCHORS[stride][anchor]) / 2
        cell[[4, 5 + label]] = math.sqrt(score)
    zero = images.flatten(1).amax(1).reshape(-1, 1, 1, 1, 1) * 0
    return [logit(torch.tensor(values, dtype=torch.float32)) + zero for values in maps]


def yolov7_heads(path, planted, strides=(8, 16, 32), **form):
    return export_for(
        path, planted, lambda x: _heads(planted, x, strides), ["output"], opset=12, **form
    )


class _NmsNode(torch.autograd.Function):
    """ONNX's own operator, with all its thresholds as inputs."""

    @staticmethod
    def forward(context, *inputs):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *inputs):
        return graph.op("NonMaxSuppression", *inputs)


def yolov7_end2end(path, planted, conf=0.25, iou=0.45, limit=100, is_score_first=False, **form):
    def network(images):
        boxes, probabilities = planted.rows(images, 3 * cells(images))
        scores, labels = probabilities.max(2, keepdim=True)
        fixed = [torch.tensor([value]) for value in (limit, iou, conf)]
        kept = _NmsNode.apply(boxes + labels * 640.0, scores.transpose(1, 2), *fixed)
        image, row = kept[:, 0], kept[:, 2]
        parts = (boxes, scores, labels) if is_score_first else (boxes, labels, scores)
        columns = [part[image, row].float() for part in parts]
        return torch.cat([image[:, None].float(), *columns], dim=1)

    return export_for(path, planted, network, ["output"], opset=12, **form)


def yolox(path, planted, is_decoded=False, **form):
    width, height = planted.fed.size
    grid = [(x, y, s) for s in (8, 16, 32) for y in range(height // s) for x in range(width // s)]
    table = np.zeros((len(grid), 5 + planted.classes), np.float32)
    objects = zip(centres(planted.corners).tolist(), planted.scores, planted.numbers, strict=True)
    for stride, ((x, y, *size), score, label) in zip((16, 32, 8), objects, strict=True):
        row = table[grid.index((x // stride, y // stride, stride))]
        row[:4] = x / stride % 1, y / stride % 1, *np.log(np.array(size) / stride)
        row[[4, 5 + label]] = math.sqrt(score)
    places = torch.tensor(grid, dtype=torch.float32)

    def network(images):
        rows = torch.from_numpy(table) + images.flatten(1).amax(1)[:, None, None] * 0
        if not is_decoded:
            return rows
        boxes = torch.cat([rows[..., :2] + places[:, :2], rows[..., 2:4].exp()], -1) * places[:, 2:]
        return torch.cat([boxes, rows[..., 4:]], dim=-1)

    return export_for(path, planted, network, ["output"], opset=11, **form)


def yolov6(path, planted):
    def network(images):
        boxes, probabilities = planted.rows(images, cells(images))
        return torch.cat([centres(boxes), boxes[..., :1] * 0 + 1, probabilities], dim=-1)

    return export_for(path, planted, network, ["outputs"])


def rtdetr(path, planted, batch=1, dynamic=(0,)):
    """Also D-FINE and DEIM."""

    def network(images, sizes):
        boxes, probabilities = planted.rows(after_sampling(images), 30)
        boxes, scores, labels = best_pairs(
            boxes / planted.sides * sizes.repeat(1, 2)[:, None], probabilities
        )
        return labels, boxes, scores

    inputs = {
        "images": torch.ones(batch, *planted.fed.tensor.shape),
        "orig_target_sizes": torch.ones(batch, 2, dtype=torch.int64),
    }
    return export(
        path,
        network,
        inputs,
        ["labels", "boxes", "scores"],
        {name: list(dynamic) for name in inputs},
    )


def hugging_face(path, planted, has_background=False, mask=None, dynamic=(0, 1, 2, 3), queries=30):
    """`mask` is the shape of `pixel_mask`'s sides, with None for one that varies."""

    def network(images, *masks):
        boxes, probabilities = planted.rows(images, queries)
        logits = logit(probabilities)
        if has_background:
            rest = 1 - probabilities.sum(-1, keepdim=True)
            logits = torch.cat([probabilities, rest], dim=-1).clamp(min=1e-9).log() + 3
        return logits * (masks[0].amin() if masks else 1), centres(boxes) / planted.sides

    inputs = {"pixel_values": torch.ones(1, *planted.fed.tensor.shape)}
    axes = {"pixel_values": list(dynamic), "logits": [0, 1], "pred_boxes": [0, 1]}
    if mask:
        inputs["pixel_mask"] = torch.ones(1, *(side or 8 for side in mask), dtype=torch.int64)
        axes["pixel_mask"] = [0, *(axis for axis in (1, 2) if not mask[axis - 1])]
    return export(path, network, inputs, ["logits", "pred_boxes"], axes)


def rfdetr(path, planted, masks=False, **form):
    def network(images):
        boxes, probabilities = planted.rows(after_sampling(images), 30)
        return centres(boxes) / planted.sides, logit(probabilities), *[prototypes(images)] * masks

    return export_for(
        path, planted, network, ["dets", "labels", "masks"][: 2 + masks], name="input", **form
    )


def torchvision(
    path, planted, order="bls", conf=0.05, iou=0.5, limit=100, is_fixed=False, softmax=False
):
    """`order` has a letter for each output: boxes, labels, scores, masks."""
    from torchvision.ops import batched_nms, remove_small_boxes

    def network(image):
        boxes, table = (part[0] for part in planted.rows(image[None], 10))
        if softmax:
            rest = 1 - table.sum(-1, keepdim=True)
            table = torch.cat([rest, table[:, 1:]], dim=-1).clamp(min=1e-9).log().softmax(-1)
        rows, labels = torch.where(table[:, 1:] > conf)
        boxes, scores, labels = boxes[rows], table[rows, labels + 1], labels + 1
        keep = remove_small_boxes(boxes, 0.01)
        keep = keep[batched_nms(boxes[keep], scores[keep], labels[keep], iou)[:limit]]
        masks = scores[keep][:, None, None, None] * image[:1]
        parts = {"b": boxes[keep], "l": labels[keep], "s": scores[keep], "m": masks}
        return tuple(parts[letter] for letter in order)

    inputs = {"images_tensors": torch.ones(planted.fed.tensor.shape)}
    return export(path, network, inputs, None, None if is_fixed else {"images_tensors": [0, 1, 2]})


def tianxiaomo(path, planted, **form):
    def network(images):
        boxes, probabilities = planted.rows(images, 3 * cells(images))
        return (boxes / planted.sides)[:, :, None], probabilities

    return export_for(path, planted, network, ["boxes", "confs"], name="input", opset=11, **form)


def of_shapes(path, inputs, outputs, metadata=None, operator=None):
    """A graph of constants. Each output is an array, or a shape for values from -2 to 2."""
    helper, generator, nodes, declared = onnx.helper, np.random.default_rng(0), [], []
    for name, values in outputs.items():
        if isinstance(values, tuple):
            values = generator.uniform(-2, 2, values).astype(np.float32)
        tensor = onnx.numpy_helper.from_array(values)
        nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        declared.append(helper.make_tensor_value_info(name, tensor.data_type, values.shape))
    if operator:
        nodes.append(helper.make_node(operator, list(inputs), ["unused"]))
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x) for name, x in inputs.items()
    ]
    graph = helper.make_graph(nodes, "graph", ports, declared)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )
    return with_metadata(path, metadata) if metadata else path
