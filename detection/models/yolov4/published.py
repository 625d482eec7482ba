"""The weights that Darknet's authors publish."""

from dataclasses import replace
from pathlib import Path

from detection.utils.errors import InputError, notify
from detection.utils.transfer import Remote, download

# Addresses are relative to the config key download.weights_url.
PUBLISHED = {
    "yolov4-p5.weights": Remote("darknet_yolo_v4_pre/yolov4-p5.weights", 283_669_892),
    "yolov4-p6.weights": Remote("darknet_yolo_v4_pre/yolov4-p6.weights", 510_868_180),
    "yolov4-csp.weights": Remote("darknet_yolo_v4_pre/yolov4-csp.weights", 211_944_840),
    "yolov4-tiny.weights": Remote("darknet_yolo_v4_pre/yolov4-tiny.weights", 24_251_276),
    "yolov4.weights": Remote(
        "darknet_yolo_v3_optimal/yolov4.weights",
        257_717_640,
        "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
    ),
}


def download_weights(name: str, base_url: str, folder: Path) -> Path:
    if name not in PUBLISHED:
        raise InputError(
            f"--download has no URL for {name or 'this model'}. It can fetch "
            f"{', '.join(PUBLISHED)}. Give the file with --weights."
        )
    remote = PUBLISHED[name]
    remote = replace(remote, address=f"{base_url.rstrip('/')}/{remote.address}")
    notify(f"Downloading {remote.url} to {folder}.")
    download(remote, folder / name)
    return folder / name
