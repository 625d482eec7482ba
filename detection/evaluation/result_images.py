"""Which of a dataset's images each detection of a results file is in.

COCO's format has the dataset's own ids, but many tools write file names, or ids of their own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from detection.data.dataset import Dataset
from detection.evaluation.image_names import ImageNames, is_number, is_whole, parts_of
from detection.evaluation.overlaps import Boxes, Labels, Overlaps
from detection.evaluation.readings import WELL_PLACED, Probe, Verdict, weigh
from detection.evaluation.result_boxes import best_fit
from detection.evaluation.result_ids import WrittenId, by_text
from detection.evaluation.results import Results
from detection.utils.errors import InputError, counted, listing, notify

OUTSIDE = -1  # an image that the dataset lacks
_Image = tuple[WrittenId, str | None]  # an id as it is written, with its file name
_Reading = dict[_Image, int]
_STEM_WRITERS = "Ultralytics and YOLOv5 use the file name without its extension as the image_id."
_OTHER_DATA = "Give --data the dataset and split that the results were made on"
_SEARCHED_IMAGES, _SEARCHED_BOXES, _TELLING_HITS = 40, 10, 3


class ImageReader:
    """Reads the image ids of results. Images outside a subset come after its samples.

    Args:
        images: Each detection's image_id, and its file_name if it has one.
        written: The detections, with their boxes as they are written.
        measured: All the images of the run that made the results, if that is known.
    """

    def __init__(
        self,
        origin: str,
        images: Sequence[_Image],
        written: Results,
        dataset: Dataset,
        measured: Sequence[_Image] = (),
    ) -> None:
        self._origin, self._written, self._dataset = origin, written, dataset
        places = {image: n for n, image in enumerate(dict.fromkeys([*images, *measured]))}
        self._rows = np.fromiter(map(places.__getitem__, images), int, len(images))
        self._images, self._is_of_run = list(places), bool(measured)
        self._known_ids = [*(sample.id for sample in dataset.samples), *dataset.other_image_ids]
        ids = by_text([image_id for image_id, _ in places], self._known_ids)
        self._by_id = {image: ids[image[0]] for image in places if image[0] in ids}

    def read(self, how: str) -> Results:
        """Returns each detection's image index, or OUTSIDE. `how` is `ids`, `names` or `auto`."""
        if how == "ids":
            reading = self._require_all(self._by_id)
        elif any(name for _, name in self._images):
            reading = self._by_file_name(is_told=how == "names")
        else:
            reading = self._by_id_or_stem(is_told=how == "names")
        if self._is_of_run:
            self._require_measured(reading)
        if outside := [name or x for (x, name), index in reading.items() if index == OUTSIDE]:
            notify(
                f"{self._origin}: the dataset lacks {counted(len(outside), 'image')}, whose "
                f"detections are left out: {listing(outside, 3)}."
            )
        return self._indices(reading)

    def _by_file_name(self, is_told: bool) -> _Reading:
        names = {image: image[1] for image in self._images if image[1]}
        reading = self._match(names, is_told)
        if reading or is_told:
            if unknown := [name for image, name in names.items() if image not in reading]:
                raise InputError(
                    f"{self._origin} has file names that are missing or not unique in "
                    f"{self._dataset.source}: {listing(unknown, 3)}. {_OTHER_DATA}, or add "
                    "--image-ids ids to match by image_id."
                )
            renamed = any(x not in (OUTSIDE, self._by_id.get(i)) for i, x in reading.items())
            if renamed and not self._is_of_run:
                notify(
                    f"{self._origin}: images are matched by each entry's file_name, since its "
                    f"image_id is not the dataset's. {_STEM_WRITERS}"
                )
            # An entry without a name is in the image that another entry names for its id.
            named = {image_id: index for (image_id, _), index in reading.items()}
            unnamed = {x: named[x[0]] for x in self._images if not x[1] and x[0] in named}
            return self._require_all(({} if renamed else self._by_id) | unnamed | reading)
        reading, examples = self._require_all(self._by_id), listing(list(names.values()), 3)
        is_one_to_one = len({reading[image] for image in names}) == len(set(names.values()))
        if not (is_one_to_one and self._is_borne_out(reading)):
            raise InputError(
                f"{self._origin} seems to be of other images: {self._dataset.source} has none of "
                f"its file names ({examples}). {_OTHER_DATA}, or add --image-ids ids if the images "
                "were only renamed."
            )
        notify(
            f"{self._origin}: no file_name is in the dataset ({examples}). Images are matched by "
            "image_id, under which the boxes lie on the objects."
        )
        return reading

    def _by_id_or_stem(self, is_told: bool) -> _Reading:
        stems, count = {image: str(image[0]) for image in self._images}, len(self._images)
        if is_told:
            return self._require_all(self._match(stems, is_told))
        if len(self._by_id) == count:
            return self._ids_unless_contradicted(stems)
        by_stem = self._match(stems, is_told)
        # A few small numbers may be file names by chance.
        is_telling = 2 * count >= len(self._known_ids) or not all(map(is_number, stems.values()))
        if len(by_stem) < count:
            return self._require_all(by_stem if len(by_stem) > len(self._by_id) else self._by_id)
        if not (is_telling or self._is_borne_out(by_stem)):
            advice = "They seem to be the images' file names: if so, add --image-ids names"
            return self._require_all(self._by_id, advice)
        self._say_stems()
        return by_stem

    def _ids_unless_contradicted(self, stems: Mapping[_Image, str]) -> _Reading:
        """Takes the dataset's own ids, unless the boxes lie on the objects of other images."""
        hits, trials = self._fit(self._by_id)
        known = ImageNames(self._dataset)
        found = {image: known.candidates(stem) for image, stem in stems.items()}
        by_stem = {image: min(indices) for image, indices in found.items() if len(indices) == 1}
        if len(set(by_stem.values())) == len(stems) and by_stem != self._by_id:
            stem_hits, stem_trials = self._fit(by_stem)
            verdict = weigh(stem_hits, hits, max(trials, stem_trials))
            if verdict == Verdict.YES:
                self._say_stems()
                return by_stem
            if verdict == Verdict.PERHAPS or (not hits and stem_hits == stem_trials > 0):
                raise InputError(
                    f"{self._origin}: its image ids may be the dataset's ids or the images' file "
                    f"names. {_STEM_WRITERS} Add --image-ids names or --image-ids ids."
                )
        if 4 * hits < trials and (example := self._misplaced_image()):
            raise InputError(
                f"{self._origin}: its image ids stand for other images than in "
                f"{self._dataset.source}: {example}. {_OTHER_DATA}, give each entry a file_name, "
                "or add --image-ids ids to score them as they are."
            )
        return self._by_id

    def _misplaced_image(self) -> str | None:
        """Looks for images whose best boxes all lie on the objects of one other image."""
        samples, labels = self._dataset.samples, Labels.of(self._dataset).boxes
        results = Probe(self._dataset, self._placed(self._by_id)).results
        everywhere = Boxes(0 * labels.image, labels.category, labels.corners, labels.area)
        others: dict[int, int] = {}
        at_home = trials = 0
        for image in np.unique(results[:, 0]).astype(int)[:_SEARCHED_IMAGES].tolist():
            best = results[results[:, 0] == image][:_SEARCHED_BOXES]
            found = Boxes.of(0 * best[:, 0], best[:, 6], best[:, 1:5])
            objects = np.unique(Overlaps.of(found, everywhere, WELL_PLACED).second)
            hits = np.bincount(labels.image[objects], minlength=len(samples))
            # Images with many objects are hit by chance.
            hits[4 * hits < np.bincount(labels.image, minlength=len(samples)).clip(max=40)] = 0
            trials += len(best) >= _TELLING_HITS
            at_home += bool(hits[image] >= 2)
            if hits.max() >= max(_TELLING_HITS, 2 * hits[image] + 1):
                others[int(hits.argmax())] = image
        if len(others) < max(3, 3 * at_home, trials / 5):
            return None
        other, image = next(iter(others.items()))
        return f"the boxes of {samples[image].id} lie on the objects of {samples[other].name}"

    def _match(self, names: Mapping[_Image, str], is_told: bool) -> _Reading:
        """Matches images by name. One that is plainly another image is OUTSIDE."""
        known, reading = ImageNames(self._dataset), {}
        for image, name in names.items():
            found = known.candidates(name)
            if len(found) == 1 or self._by_id.get(image) in found:
                reading[image] = min(found) if len(found) == 1 else self._by_id[image]
            elif not found and self._is_of_run:
                reading[image] = OUTSIDE
        inside = {image: index for image, index in reading.items() if index != OUTSIDE}
        if not inside:
            return {}
        folder_of = {image: parts_of(name)[:-1] for image, name in names.items()}
        matched = {names[image]: index for image, index in inside.items()}
        foreign = set() if is_told else known.of_other_folders(matched)
        inside = {image: x for image, x in inside.items() if folder_of[image] not in foreign}
        losers = self._losers(known, names, inside, is_told)
        # A loser's whole folder is another, unless a winner is in it too, as with two extensions.
        contested = {inside[image] for image in losers}
        winners = [x for x, index in inside.items() if index in contested and x not in losers]
        foreign |= {folder_of[image] for image in losers} - {folder_of[image] for image in winners}
        reading |= {x: OUTSIDE for x in names if x in losers or folder_of[x] in foreign}
        if not is_told:
            self._require_same_images(known, names, reading)
        return reading

    def _losers(
        self, known: ImageNames, names: Mapping[_Image, str], reading: _Reading, is_told: bool
    ) -> set[_Image]:
        """Returns the images that are matched to one which another has a better claim to."""
        claims = defaultdict(list)
        for image, index in reading.items():
            claims[index].append(image)
        losers: set[_Image] = set()
        for index, images in claims.items():
            rivals = list(dict.fromkeys(names[image] for image in images))
            ids = {str(image_id).removesuffix(".0") for image_id, _ in images}
            if len(rivals) == 1 and len(ids) > 1 and not is_told:
                raise InputError(
                    f"{self._origin} has the file name {rivals[0]} under several image ids "
                    f"({listing(sorted(ids), 3)}). {_OTHER_DATA}, or add --image-ids names if "
                    "they are one image."
                )
            is_contested = len(rivals) > 1 and (len(ids) > 1 or images[0][1] is not None)
            if is_contested and index < len(self._dataset.samples):
                if (winner := known.rightful(rivals, index)) is None:
                    raise InputError(
                        f"{self._origin}: {' and '.join(rivals[:2])} could both be "
                        f"{known.names[index]} of {self._dataset.source}. {_OTHER_DATA}, or remove "
                        "the other images' entries."
                    )
                losers.update(image for image in images if names[image] != winner)
        return losers

    def _require_same_images(
        self, known: ImageNames, names: Mapping[_Image, str], reading: _Reading
    ) -> None:
        """Refuses names that match only the files' names, where the folders are plainly others."""
        inside = {names[image]: x for image, x in reading.items() if x != OUTSIDE}
        doubted = next((x for x, index in inside.items() if known.contradicts(x, index)), None)
        if inside and doubted is None:
            return
        if doubted and is_whole(doubted) and self._is_borne_out(reading):
            return
        raise InputError(
            f"{self._origin} is of other images with the same file names: "
            f"{doubted or next(iter(names.values()))} is not in {self._dataset.source}. "
            f"{_OTHER_DATA}, or add --image-ids names if they show the same scenes."
        )

    def _require_all(self, reading: _Reading, advice: str = _OTHER_DATA) -> _Reading:
        if unread := [image[0] for image in self._images if image not in reading]:
            raise InputError(
                f"{self._origin} has image ids that {self._dataset.source} lacks: "
                f"{listing(unread, 4)}. The dataset's are {listing(self._known_ids, 4)}. {advice}. "
                f"{_STEM_WRITERS}"
            )
        return reading

    def _require_measured(self, reading: _Reading) -> None:
        seen, samples = set(reading.values()), self._dataset.samples
        if unseen := [sample.name for index, sample in enumerate(samples) if index not in seen]:
            raise InputError(
                f"{self._origin} is from a run that did not see {len(unseen)} of the "
                f"{counted(len(samples), 'image')} ({listing(unseen, 3)}), whose objects would "
                f"count as missed. {_OTHER_DATA}. If the run had --limit, give the same --limit."
            )

    def _say_stems(self) -> None:
        notify(f"{self._origin}: its image ids are read as the images' file names. {_STEM_WRITERS}")

    def _is_borne_out(self, reading: _Reading) -> bool:
        hits, trials = self._fit(reading)
        return hits >= max(1, trials / 10)

    def _fit(self, reading: _Reading) -> tuple[int, int]:
        return best_fit(self._placed(reading), self._dataset)

    def _placed(self, reading: _Reading) -> Results:
        """Returns the detections that a reading puts into the dataset's samples."""
        images = self._indices(reading)
        is_inside = (images >= 0) & (images < len(self._dataset.samples))
        return np.column_stack([images, self._written[:, 1:]])[is_inside]

    def _indices(self, reading: _Reading) -> Results:
        return np.array([reading.get(image, OUTSIDE) for image in self._images], float)[self._rows]
