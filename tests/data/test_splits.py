"""Telling a training split, however the user points at it."""

from pathlib import Path

from detection.data.formats.layouts import open_dataset
from tests.data.label_files import coco
from tests.support.exports import write

FILES = {
    **{f"d/images/{name}.png": "" for name in ("train/a", "train/b", "val/c")},
    **{f"r/{split}/images/a.png": "" for split in ("train", "valid")},
    **{f"j/{name}.json": coco([]) for name in ("instances_train2017", "lvis_train", "train_x_val")},
    "j/train/_annotations.coco.json": coco([]),
    "train/project/images/a.png": "",
    "train_station/images/a.png": "",
    "d/train.txt": "images/train/a.png",
    "d/all.txt": "images/train/a.png",
    "d/val.txt": "images/train/b.png",
    "d/data.yaml": "train: images/train\nval: images/val",
    "y/same.yaml": "path: ../d\ntrain: images\nval: images",
    "y/only.yaml": "path: ../d\ntrain: images/val",
    "y/named.yaml": "path: ../d\nval: images/train",
    "y/absent.yaml": "path: ../d\ntrain: gone\nval: images/val",
    "d/same.data": "train=train.txt\nvalid=all.txt",
    "d/lists.data": "train=train.txt\nvalid=val.txt",
}
TRAINING = [
    "d/images/train", "r/train", "r/train/images", "j/instances_train2017.json", "j/lvis_train.json",
    "j/train/_annotations.coco.json", "d/train.txt", "y/same.yaml", "y/only.yaml", "y/named.yaml",
    "d/same.data",
]  # fmt: skip
OTHERS = [
    "d", "d/images/val", "r", "j/train_x_val.json", "train/project/images", "train_station",
    "d/val.txt", "y/absent.yaml", "d/lists.data",
]  # fmt: skip


def test_a_training_split_is_known_as_one():
    for name, content in FILES.items():
        write(Path(name), content)
    assert [x for x in TRAINING + OTHERS if open_dataset(Path(x)).is_training_split] == TRAINING
    assert open_dataset(Path("d"), "train").is_training_split
