"""Writers of tiny datasets. Boxes are x, y, width, height in pixels."""

from pathlib import Path

import cv2
import numpy as np

SIDE = 200


def image(path, shade=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((SIDE, SIDE, 3), shade, np.uint8)
    Path(path).write_bytes(cv2.imencode(Path(path).suffix, pixels)[1].tobytes())


def detections(boxes, category=0, image_id="a"):
    return [dict(image_id=image_id, category_id=category, bbox=box, score=0.9) for box in boxes]


def voc(boxes, source="", extra=""):
    objects = "".join(
        f"<object><name>cup</name>{extra}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
        for x, y, w, h in boxes
    )
    source = source and f"<source><database>{source}</database></source>"
    return f"<annotation>{source}{objects}</annotation>"


def coco(annotations, **of_image):
    return dict(
        images=[dict(id=1, file_name="a.png", width=SIDE, height=SIDE, **of_image)],
        categories=[dict(id=1, name="cup")],
        annotations=[dict(image_id=1, category_id=1) | fields for fields in annotations],
    )


def yolo(boxes, category=0):
    rows = ([x + w / 2, y + h / 2, w, h] for x, y, w, h in boxes)
    return "".join(f"{category} {' '.join(str(v / SIDE) for v in row)}\n" for row in rows)
