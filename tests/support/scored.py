"""Small COCO datasets and results, written out and scored."""

import json
from pathlib import Path

import numpy as np


def write_truth(objects, images, names=("a", "b", "c")):
    """`objects` are (image id, category id, box), and may end in a dict of further fields."""
    annotations = [
        dict(
            id=n,
            image_id=image,
            category_id=category,
            bbox=list(box),
            area=box[2] * box[3],
            iscrowd=0,
        )
        | (more[0] if more else {})
        for n, (image, category, box, *more) in enumerate(objects, start=1)
    ]
    content = dict(
        info={},
        images=[dict(id=i, file_name=f"{i}.jpg", width=500, height=500) for i in images],
        categories=[dict(id=i, name=name) for i, name in enumerate(names, start=1)],
        annotations=annotations,
    )
    Path("truth.json").write_text(json.dumps(content))
    return "truth.json"


def results(rows):
    return [dict(image_id=i, category_id=c, bbox=list(box), score=s) for i, c, box, s in rows]


def random_case(seed, images=25, levels=40):
    """With crowds, tied scores, empty images, and a class that has detections but no objects."""
    random, objects, found = np.random.default_rng(seed), [], []
    ids = (random.permutation(images) * 3 + 5).tolist()
    for image in ids[1:]:
        for _ in range(random.integers(1, 7)):
            box = np.array([*random.uniform(0, 250, 2), *random.uniform(30, 200, 2)]).round(1)
            category = int(random.integers(1, 3))
            objects.append(
                (image, category, box.tolist(), dict(iscrowd=int(random.random() < 0.1)))
            )
            for _ in range(random.integers(0, 4)):
                error = random.uniform(0, 0.3)
                score = round(levels * random.beta(1 + 12 * (0.3 - error), 2)) / levels
                near = np.abs(box * random.normal(1, error, 4)).round(1).tolist()
                found.append((image, category if random.random() < 0.9 else 3, near, score))
    found.append((ids[0], 1, [1, 1, 9, 9], 0.9))
    return write_truth(objects, ids), results(found)
