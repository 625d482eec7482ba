"""Building torchvision's detectors as they are published, without any download."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection import ssdlite
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from detection.processing.nms import Thresholds

# The biases of each kind of class head, and the number of anchors that share them.
_CLASS_BIASES = {
    ("rcnn", "roi_heads.box_predictor.cls_score.bias"): 1,
    ("retinanet", "head.classification_head.cls_logits.bias"): 9,
    ("fcos", "head.classification_head.cls_logits.bias"): 1,
    ("ssd300", "head.classification_head.module_list.0.bias"): 4,
    ("ssdlite", "head.classification_head.module_list.0.1.bias"): 6,
}
_SSDLITE_TAIL, _FULL_TAIL = "backbone.features.1.3.0.weight", 960
UNUSED_HEADS = ("roi_heads.mask_", "roi_heads.keypoint_")


def classes_in(name: str, tensors: Mapping[str, Tensor]) -> int | None:
    """Counts the labels, background included. None if the tensors are of another architecture."""
    for (kind, key), anchors in _CLASS_BIASES.items():
        if kind in name and key in tensors and tensors[key].numel() % anchors == 0:
            return tensors[key].numel() // anchors
    return None


def build_detector(name: str, classes: int, tensors: Mapping[str, Tensor]) -> Any:
    """Builds the variant that fits the tensors, without a mask or keypoint head."""
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    if len(tensors.get(_SSDLITE_TAIL, ())) == _FULL_TAIL:
        _widen_tail(model, classes)
    if not (name.startswith("ssd") or name.endswith("_v2")):
        _freeze_norms(model)  # as torchvision does only where it downloads weights
    if hasattr(model, "roi_heads"):
        heads = model.roi_heads
        heads.mask_head = heads.mask_predictor = None
        heads.keypoint_head = heads.keypoint_predictor = None
    return model


def box_selector(model: Any) -> Any:
    """Returns the module that holds the model's thresholds."""
    return getattr(model, "roi_heads", model)


def _widen_tail(model: Any, classes: int) -> None:
    """An SSDlite that started from ImageNet's weights has twice the channels in its last stage."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    features = models.mobilenet_v3_large(norm_layer=norm).features
    model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(features, 13, norm)
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead([672, _FULL_TAIL, 512, 256, 256, 128], anchors, classes, norm)


def _freeze_norms(model: nn.Module) -> None:
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            model.set_submodule(name, FrozenBatchNorm2d(norm.num_features, norm.eps))


class DetectionTable(nn.Module):
    """Runs a detector on prepared images, and gives one table for the whole batch.

    Its columns are the index in the batch, x1, y1, x2, y2 in input pixels, score and label.
    """

    def __init__(self, model: Any, thresholds: Thresholds) -> None:
        """Wraps the model, and changes its thresholds and transform in place."""
        super().__init__()
        selector = box_selector(model)
        selector.score_thresh, selector.nms_thresh = thresholds.score, thresholds.iou
        selector.detections_per_img = thresholds.max_detections
        model.transform = _PaddingOnly(0, 0, [], [], model.transform.size_divisible)
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        tables = []
        for index, found in enumerate(self.model(list(images))):
            columns = found["boxes"], found["scores"][:, None], found["labels"][:, None]
            table = torch.cat([column.float() for column in columns], dim=1)
            tables.append(nn.functional.pad(table, (1, 0), value=index))
        return [torch.cat(tables)]  # `vstack` would export as a sequence, which OpenVINO lacks


class _PaddingOnly(GeneralizedRCNNTransform):
    """Leaves resizing and normalising to the preprocessor, so that they are timed in its stage."""

    def normalize(self, image: Tensor) -> Tensor:
        return image

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target
