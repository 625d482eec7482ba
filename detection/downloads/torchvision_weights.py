"""The weights that torchvision publishes."""

from pathlib import Path

import torch

from detection.downloads.transfer import Remote, download
from detection.errors import InputError, notify
from detection.files import sha256_of
from detection.locations import download_folder, usual_places


def has_digest_of(url: str, sha256: str) -> bool:
    """Tells a published file by the start of its SHA-256, with which its name ends."""
    return sha256.startswith(Path(url).stem.rpartition("-")[2])


def find_published(url: str, may_download: bool) -> Path | None:
    """Looks in weights/ and in torchvision's own cache, and only then downloads the file."""

    def check(path: Path) -> None:
        if not has_digest_of(url, sha256_of(path)):
            raise InputError(
                f"{path} is not the published {name}: its SHA-256 differs. Delete it if it is "
                "still there, and run again with --download."
            )

    name = Path(url).name
    places = [*usual_places("weights", name), Path(torch.hub.get_dir(), "checkpoints", name)]
    if found := next((path for path in places if path.is_file()), None):
        check(found)
    elif may_download:
        found = download_folder() / "weights" / name
        notify(f"Downloading {url} to {found.parent}.")
        download(Remote(url), found, check)
    return found
