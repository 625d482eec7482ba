"""The ids of results files, as other tools write them."""

from pathlib import Path

import pytest

import detection
from detection.data.class_names import coco_names
from tests.support.exports import write

NAMES = ["person", "stop sign", "toothbrush"]
COCO_IDS, COCO_NUMBERS = [1, 13, 90], [0, 11, 79]
FILES = ["000003.jpg", "000001.jpg", "000002.jpg"]


def box(n):
    return [60 * n, 10, 40, 40]


def truth(category_ids=(5, 7, 9), image_ids=(1, 2, 3), more=()):
    """Image n holds one object, of category n."""
    return dict(
        images=[
            dict(id=i, file_name=f"val/{name}") for i, name in zip(image_ids, FILES, strict=True)
        ],
        categories=[*more, *(dict(id=i, name=x) for i, x in zip(category_ids, NAMES, strict=True))],
        annotations=found(category_ids, image_ids),
    )


def found(category_ids=(5, 7, 9), image_ids=(1, 2, 3), **columns):
    return [
        dict(image_id=image_ids[n], category_id=category_ids[n], bbox=box(n), score=0.9)
        | {key: values[n] for key, values in columns.items()}
        for n in range(3)
    ]


@pytest.fixture
def score(cli):
    def run(results, labels, *words):
        files = write(Path("results.json"), results), write(Path("gt.json"), labels)
        result = cli("score", files[0], "--data", files[1], *words)
        result.ap = result.record and pytest.approx(result.record["accuracy"]["ap"])
        return result

    return run


@pytest.mark.parametrize("subset", [[], ["--limit", 2]])
@pytest.mark.parametrize(
    "results",
    [
        found(image_ids=(3, 1, 2), file_name=FILES),
        found(image_ids=(0, 0, 0), file_name=[f"C:\\data\\val\\{name}" for name in FILES]),
        found(image_ids=FILES),
        found(image_ids=[name[:-4] for name in FILES]),
        truth(image_ids=(30, 20, 10), category_ids=(9, 5, 7)),
    ],
)
def test_images_are_matched_by_name(score, results, subset):
    result = score(results, truth(), *subset)
    assert result.ap == 1
    assert "file_name" in result.err or "file names" in result.err


def test_numbers_that_fit_only_as_stems(score):
    assert score(found(image_ids=(3, 1, 2)), truth(image_ids=(11, 12, 13))).ap == 1


def test_the_boxes_tell_whether_numbers_that_fit_both_ways_are_ids_or_stems(score):
    stems = score(found(image_ids=(3, 1, 2)), truth())
    assert stems.ap == 1
    assert "read as the images' file names" in stems.err
    assert score(found(image_ids=(3, 1, 2)), truth(), "--image-ids", "ids").ap == 0
    ids = score(found(), truth())
    assert (ids.ap, ids.err) == (1, "")


def test_names_from_another_dataset_are_refused(score):
    result = score(found(file_name=[*FILES[:2], "other.jpg"]), truth())
    assert result.status == 2
    assert "other.jpg" in result.err


@pytest.mark.parametrize(
    ("written", "dataset_ids", "words"),
    [
        ((0, 1, 2), (5, 7, 9), "class indices from 0"),
        ((1, 2, 3), (0, 1, 2), "Ultralytics adds 1"),
        (COCO_IDS, (0, 1, 2), "COCO's ids"),
        (["Person", "stop_sign", "toothbrush"], (5, 7, 9), "names"),
    ],
)
def test_categories_are_read_in_the_only_way_that_fits(score, written, dataset_ids, words):
    result = score(found(written), truth(dataset_ids))
    assert result.ap == 1
    assert words in result.err


def test_numbers_up_to_79_against_cocos_ids(score):
    unused = 12, 26, 29, 30, 45, 66, 68, 69, 71, 83
    ids = [n for n in range(1, 91) if n not in unused]
    others = [dict(id=i, name=x) for i, x in zip(ids, coco_names(), strict=True) if x not in NAMES]
    assert score(found(COCO_NUMBERS), truth(COCO_IDS, more=others)).ap == 1


def test_ids_that_fit_but_contradict_the_labels_are_read_as_indices(score):
    roboflow = truth((1, 2, 3), more=[dict(id=0, name="things")])
    assert score(found((0, 1, 2)), roboflow).ap == 1
    assert score(found((0, 1, 2)), roboflow, "--category-ids", "ids").ap == 0


def test_a_reading_that_contradicts_the_labels_is_not_taken(score):
    result = score(found((2, 0, 1)), truth())
    assert result.status == 2
    assert "--category-ids: from-0" in result.err


def test_a_coco_model_on_a_few_of_its_classes(score):
    zebra = dict(image_id=1, category_id=22, bbox=[0, 90, 9, 9], score=0.9)
    result = score([*found(COCO_NUMBERS), zebra], truth())
    assert result.ap == 1
    assert "no category for 22" in result.err
    named = score(
        [*found((0, 1, 2), category_name=NAMES), zebra | {"category_name": "zebra"}], truth()
    )
    assert named.ap == 1
    assert "no category for zebra" in named.err


def test_names_that_contradict_the_datasets_get_a_notice(score):
    assert "cat as person" in score(found(category_name=["cat", "dog", "bird"]), truth()).err
    assert score(found(category_name=["person", "stop", "brush"]), truth()).ap == 1


def test_names_and_ids_that_both_contradict_the_labels_are_refused(score):
    result = score(found((7, 9, 5), category_name=["cat", "dog", "bird"]), truth())
    assert result.status == 2
    assert "--class-map" in result.err


def test_a_class_under_another_name_is_not_lost(score):
    results = found((0, 1, 2), category_name=["pedestrian", *NAMES[1:]])
    assert "--class-map 'person=pedestrian'" in score(results, truth()).err
    assert score(results, truth(), "--class-map", "person=pedestrian").ap == 1


def test_a_coco_object_from_python():
    labels = write(Path("gt.json"), truth())
    assert detection.score(truth(), labels).ap == pytest.approx(1)
    assert detection.score(found((2, 0, 1)), labels, category_ids="from-0").ap == 0
