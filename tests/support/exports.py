"""One COCO dataset, rewritten in each format and as each tool exports it.

A writer takes the clean content, its images' folder and an empty folder. It returns what a user
would give as --data. `names` are the classes in the model's order.
"""

import json
from collections import defaultdict
from pathlib import Path

import yaml

KEEPS_CROWDS, LOSES_CROWDS = {}, {}


def style(table):
    return lambda writer: table.setdefault(writer.__name__, writer)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))
    return path


def link_images(content, images, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for image in content["images"]:
        (folder / image["file_name"]).symlink_to(images / image["file_name"])
    return [folder / image["file_name"] for image in content["images"]]


def renumber(content, key, new_ids):
    reference = {"images": "image_id", "categories": "category_id"}[key]
    ids = {entry["id"]: new for entry, new in zip(content[key], new_ids, strict=False)}
    for entry in content[key]:
        entry["id"] = ids[entry["id"]]
    for annotation in content["annotations"]:
        annotation[reference] = ids[annotation[reference]]


def objects(content):
    """For each image, its objects as a name and a box."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(
            (names[annotation["category_id"]], annotation["bbox"])
        )
    return [(image, by_image[image["id"]]) for image in content["images"]]


def write_labels(content, names, folder, polygons=False, gap=" ", end="\n"):
    for image, annotations in objects(content):
        lines = []
        for name, (x, y, w, h) in annotations:
            values = (
                [x, y + h / 2, x + w / 3, y, x + w, y + h]
                if polygons
                else [x + w / 2, y + h / 2, w, h]
            )
            sides = [image["width"], image["height"]] * 3
            fractions = [f"{value / side:.7f}" for value, side in zip(values, sides, strict=False)]
            lines.append(gap.join([str(names.index(name)), *fractions]) + end)
        if lines:
            write(folder / f"{Path(image['file_name']).stem}.txt", "".join(lines))


def write_xml(content, folder, origin):
    for image, annotations in objects(content):
        parts = [f"<size><width>{image['width']}</width><height>{image['height']}</height></size>"]
        for name, (x, y, w, h) in annotations:
            corners = dict(xmin=x + origin, ymin=y + origin, xmax=x + w, ymax=y + h)
            box = "".join(f"<{tag}>{value:g}</{tag}>" for tag, value in corners.items())
            part = "<part><name>hand</name><bndbox><xmin>9</xmin></bndbox></part>"
            parts.append(f"<object>{part}<name>{name}</name><bndbox>{box}</bndbox></object>")
        write(
            folder / f"{Path(image['file_name']).stem}.xml",
            f"<annotation>{''.join(parts)}</annotation>",
        )


@style(KEEPS_CROWDS)
def untidy_ids(content, images, folder, names):
    link_images(content, images, folder / "größe")
    renumber(content, "images", (f"picture {9999 - n}" for n in range(9999)))
    for number, annotation in enumerate(content["annotations"]):
        annotation["id"] = number % 2
    return write(folder / "größe" / "labels.json", content, "utf-8-sig")


@style(KEEPS_CROWDS)
def sparse_and_quoted(content, images, folder, names):
    link_images(content, images, folder / "val")
    content = {key: content[key] for key in ("images", "annotations", "categories")}
    for image in content["images"]:
        del image["width"], image["height"]
    for annotation in content["annotations"]:
        del annotation["area"], annotation["id"]
        annotation["bbox"] = [str(value) for value in annotation["bbox"]]
        annotation["image_id"] = str(annotation["image_id"])
        if annotation.pop("iscrowd"):
            annotation["iscrowd"] = "1"
    write(folder / "annotations" / "val.json", content, "utf-16")
    return folder


@style(KEEPS_CROWDS)
def roboflow(content, images, folder, names):
    link_images(content, images, folder / "valid")
    renumber(content, "categories", range(1, 999))
    content["categories"].insert(0, dict(id=0, name=names[0], supercategory="none"))
    write(folder / "valid" / "_annotations.coco.json", content)
    for split in ("train", "test"):
        write(folder / split / "_annotations.coco.json", content | {"annotations": []})
    return folder


@style(KEEPS_CROWDS)
def label_studio(content, images, folder, names):
    link_images(content, images, folder / "images")
    content["categories"].sort(key=lambda category: category["name"])
    renumber(content, "categories", range(999))
    renumber(content, "images", range(9999))
    for image in content["images"]:
        image["file_name"] = "..\\..\\label-studio\\media\\upload\\4\\" + image["file_name"]
    write(folder / "result.json", content)
    return folder


@style(KEEPS_CROWDS)
def cvat_with_other_spellings_and_a_class_more(content, images, folder, names):
    link_images(content, images, folder / "images" / "default")
    renumber(content, "categories", range(1, 999))
    for category in content["categories"]:
        name = {"tv": "tvmonitor", "couch": "sofa"}.get(category["name"], category["name"])
        category["name"] = name.title().replace(" ", "_")
    content["categories"].append(dict(id=999, name="yeti"))
    content["annotations"].append(content["annotations"][0] | {"category_id": 999})
    write(folder / "annotations" / "instances_default.json", content)
    return folder


@style(KEEPS_CROWDS)
def graphcore(content, images, folder, names):
    link_images(content, images, folder / "coco" / "images" / "val2017")
    for name in ("instances_val2017", "instances_train2017", "person_keypoints_val2017"):
        write(
            folder / "coco" / "annotations" / f"{name}.json",
            content if "s_val" in name[:13] else {},
        )
    write(folder / "notes.txt", "")
    return folder


@style(LOSES_CROWDS)
def data_yaml_with_a_map(content, images, folder, names):
    link_images(content, images, folder / "set" / "images" / "val")
    write_labels(content, names[::-1], folder / "set" / "labels" / "val")
    described = dict(
        path="set", train="images/train", val="images/val", names=dict(enumerate(names[::-1]))
    )
    return write(folder / "data.yaml", yaml.dump(described))


@style(LOSES_CROWDS)
def roboflow_polygons(content, images, folder, names):
    link_images(content, images, folder / "valid" / "images")
    write_labels(content, sorted(names), folder / "valid" / "labels", polygons=True)
    described = dict(
        train="../train/images", val="../valid/images", nc=len(names), names=sorted(names)
    )
    write(folder / "data.yaml", yaml.dump(described))
    return folder


@style(LOSES_CROWDS)
def darknet_from_windows(content, images, folder, names):
    paths = link_images(content, images, folder / "obj")
    write_labels(content, names[::-1], folder / "obj", gap="\t", end=" \r\n\r\n")
    write(folder / "obj.names", "\r\n".join(names[::-1]))
    write(
        folder / "test.txt", "".join(f"C:\\darknet\\data\\obj\\{path.name}\r\n" for path in paths)
    )
    lines = [
        f"classes= {len(names)}",
        "train = data/train.txt",
        "valid = data/test.txt",
        "names = data/obj.names",
    ]
    return write(folder / "obj.data", "\r\n".join(lines))


@style(LOSES_CROWDS)
def list_without_names(content, images, folder, names):
    paths = link_images(content, images, folder / "images" / "val2017")
    write_labels(content, names, folder / "labels" / "val2017")
    return write(
        folder / "val2017.txt", "\n".join(f"./{path.relative_to(folder)}" for path in paths)
    )


@style(LOSES_CROWDS)
def bare_folder_with_labels_beside(content, images, folder, names):
    link_images(content, images, folder)
    write_labels(content, names[::-1], folder)
    write(folder / "classes.txt", "\n".join(names[::-1]))
    return folder


@style(LOSES_CROWDS)
def bare_folder_with_splits(content, images, folder, names):
    for split in ("train", "val"):
        link_images(content, images, folder / "images" / split)
    write_labels(content, names, folder / "labels" / "val")
    return folder


@style(LOSES_CROWDS)
def voc_devkit(content, images, folder, names):
    root = folder / "VOCdevkit" / "VOC2007"
    paths = link_images(content, images, root / "JPEGImages")
    write_xml(content, root / "Annotations", origin=1)
    for name in ("val", "train", "trainval", "cat_val"):
        listed = paths if name == "val" else paths[:1]
        write(root / "ImageSets" / "Main" / f"{name}.txt", "\n".join(path.stem for path in listed))
    return folder


@style(LOSES_CROWDS)
def voc_beside_the_images(content, images, folder, names):
    link_images(content, images, folder)
    write_xml(content, folder, origin=0)
    return folder
