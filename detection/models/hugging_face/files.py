"""Finding a Hugging Face model's files: in a folder, in the hub's cache, or by download."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from detection.utils.errors import InputError, notify, quiet_logger
from detection.utils.files import read_json, sha256_of, user_path
from detection.utils.process_state import attribute_set, environment_with
from detection.utils.progress import progress_bar

_WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@contextmanager
def hub_switches(*, is_offline: bool) -> Iterator[None]:
    """Turns the hub client's usage reporting off for a block, and if asked all its requests."""
    # The client has read its variables on import. Its Rust helper reads them when it starts.
    with (
        attribute_set(constants, "HF_HUB_OFFLINE", True) if is_offline else nullcontext(),
        attribute_set(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        environment_with({"HF_HUB_DISABLE_TELEMETRY": "1"}),
        quiet_logger("huggingface_hub"),
    ):
        yield


class ModelFiles:
    """The files of a folder or of a model on the hub. Only those not in the cache are downloaded.

    Attributes:
        source: The folder's absolute path, or the name on the hub.
        folder: Where the files are.
        config: The content of config.json.
    """

    def __init__(self, name: str, download: bool) -> None:
        path = user_path(name)
        self.is_local = path.is_dir()
        if not self.is_local and (path.exists() or not _HUB_NAME.fullmatch(name)):
            raise InputError(
                f"{name} is neither a folder nor a name such as facebook/detr-resnet-50. After "
                "hf:, put the folder that save_pretrained wrote, or the model's name on the "
                "Hugging Face Hub."
            )
        self.source = str(path.resolve()) if self.is_local else name
        self._download = download
        self._revision: str | None = None
        config = self.find("config.json")
        self.folder, self.config = config.parent, _read_object(config)
        self._revision = self.folder.name  # so that all files are from one commit

    def find(self, *names: str) -> Path:
        """Returns the first of these files that the model has."""
        if found := next(filter(None, map(self._at_hand, names)), None):
            return found
        if not (self.is_local or self._download):
            raise InputError(
                f"{self.source} is not a folder, and its {names[0]} is not in Hugging Face's "
                "cache. Add --download (download=True) to fetch it."
            )
        if not self.is_local and (found := next(filter(None, map(self._fetched, names)), None)):
            return found
        raise InputError(
            f"{self.source} has no {names[0]}. Save both the model and its image processor there, "
            "with save_pretrained."
        )

    def weights(self) -> list[Path]:
        """Returns the file of weights, or its shards."""
        path = self.find(*_WEIGHTS)
        if path.suffix != ".json":
            return [path]
        places = _read_object(path).get("weight_map")
        shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not shards or any(Path(shard).name != shard for shard in shards):
            raise InputError(f"{path} does not list files in its own folder. Save the model again.")
        return [self.find(shard) for shard in shards]

    def _at_hand(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.source, name)).is_file() else None
        cached = huggingface_hub.try_to_load_from_cache(self.source, name, revision=self._revision)
        return Path(cached) if isinstance(cached, str) else None

    def _fetched(self, name: str) -> Path | None:
        bar: Any = partial(_download_bar, name)
        try:
            with hub_switches(is_offline=False):
                path = huggingface_hub.hf_hub_download(
                    self.source, name, revision=self._revision, tqdm_class=bar
                )
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # of the client, its HTTP library or the disk
            cause = " ".join(str(error.__cause__ or error).split())[:200]
            raise InputError(
                f"Cannot download {name} of {self.source} ({cause}). Check the name and the "
                "connection. For a private or gated model, run `hf auth login` first."
            ) from None
        notify(f"Downloaded {self.source} to {Path(path).parent}.")
        return Path(path)


def _download_bar(name: str, total: int | None = None, initial: int = 0, **_: Any) -> Any:
    return progress_bar(desc=name, total=total, initial=initial, unit="B", unit_scale=True)


def _read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON file of settings."""
    if not isinstance(content := read_json(path), dict):
        raise InputError(
            f"{path} does not contain a JSON object. Download or save the model again."
        )
    return content


def digest_of(shards: list[Path]) -> str:
    """Returns a file's SHA-256, or that of several files' digests."""
    digests = list(map(sha256_of, shards))
    return digests[0] if len(shards) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
