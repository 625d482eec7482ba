"""Runs Darknet files in OpenCV 4. It is a script for an environment that has only that and NumPy.

Arguments: a .npy file of RGB uint8 images at the input size, then weights files. Beside each of
these it writes a .npy file of (images, N, 5 + classes), as `Detector.candidates` orders and scales
them, except that OpenCV multiplies the class probabilities by the objectness.
"""

import sys
from pathlib import Path

import cv2
import numpy as np


def candidates(network, image):
    network.setInput(cv2.dnn.blobFromImage(image, 1 / 255))
    names = sorted(network.getUnconnectedOutLayersNames(), key=lambda x: int(x.split("_")[1]))
    heads = []
    for name, rows in zip(names, network.forward(names), strict=True):
        anchors = network.getLayer(name).blobs[0].size // 2
        heads += list(rows.reshape(-1, anchors, rows.shape[1]).swapaxes(0, 1))
    found = np.concatenate(heads)
    found[:, :4] *= [*image.shape[1::-1]] * 2
    return found


if __name__ == "__main__":
    images = np.load(sys.argv[1])
    for weights in map(Path, sys.argv[2:]):
        network = cv2.dnn.readNetFromDarknet(str(weights.with_suffix(".cfg")), str(weights))
        np.save(weights.with_suffix(".npy"), [candidates(network, image) for image in images])
