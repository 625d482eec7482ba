"""COCO val2017: its annotations, and as many of its images as a run needs."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from detection.data.images import read_image
from detection.utils.errors import InputError, notify
from detection.utils.files import atomic_path
from detection.utils.progress import progress_bar
from detection.utils.transfer import Remote, download

ANNOTATIONS = "annotations/instances_val2017.json"
MOST_SINGLE_IMAGES = 1000  # beyond this, the archive of all 5,000 is the faster way
_LARGEST_MEMBER = 1 << 30


def is_coco_image(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{12}\.jpg", name))


def download_annotations(base_url: str, folder: Path) -> Path:
    url = f"{base_url.rstrip('/')}/annotations/annotations_trainval2017.zip"
    _extract_from(url, folder, {ANNOTATIONS: folder / ANNOTATIONS})
    return folder / ANNOTATIONS


def download_images(base_url: str, paths: Sequence[Path]) -> None:
    """Downloads COCO val2017 images to `paths`, which are in one folder and have COCO's names."""
    base_url, folder = base_url.rstrip("/"), paths[0].parent
    if len(paths) > MOST_SINGLE_IMAGES:
        members = {f"val2017/{path.name}": path for path in paths}
        _extract_from(f"{base_url}/zips/val2017.zip", folder.parent, members)
        return
    source = Remote(f"{base_url}/val2017").url
    notify(f"Downloading {len(paths)} of the images at {source} to {folder}.")
    for path in progress_bar(paths, desc="Downloading", unit="image"):
        download(Remote(f"{base_url}/val2017/{path.name}"), path, read_image, progress=False)


def _extract_from(url: str, folder: Path, members: Mapping[str, Path]) -> None:
    """Downloads an archive and extracts `members` to the given paths, never to its own."""
    path, remote = folder / url.rpartition("/")[2], Remote(url)
    if not path.exists():
        notify(f"Downloading {remote.url} to {folder}.")
        download(remote, path)
    try:
        with zipfile.ZipFile(path) as archive:
            for name, target in members.items():
                if archive.getinfo(name).file_size > _LARGEST_MEMBER:
                    raise zipfile.BadZipFile(f"{name} is far too large")
                with (
                    archive.open(name) as source,
                    atomic_path(target) as partial,
                    partial.open("wb") as file,
                ):
                    shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        path.unlink()
        raise InputError(
            f"{remote.url} is not the expected archive ({error}). It was not kept. Try again, and "
            "check that a proxy or a login page is not intercepting the download."
        ) from None
    path.unlink()
