"""The cache of compiled and converted models."""

import os
from pathlib import Path

import pytest

from detection.models.onnx.graph import OnnxGraph
from detection.utils import cache


def entries():
    return sorted(path for path in Path("compiled").iterdir() if path.suffix != ".json")


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_compile_only_fills_it_and_damage_is_rebuilt(cli, squares, monkeypatch, name):
    words = [*squares.words, "--runtime", name]
    assert cli(*words, "--compile-only").status == 0
    assert not Path("runs").exists()
    (entry,) = entries()
    with monkeypatch.context() as patch:
        patch.delattr(OnnxGraph, "model")
        assert cli(*words).record["accuracy"]["ap"] == pytest.approx(1)

    data = entry.read_bytes()
    entry.write_bytes(data[: len(data) // 2] + bytes(4000) + data[len(data) // 2 + 4000 :])
    result = cli(*words)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert "is damaged" in result.err
    assert cli(*words).err == ""


def test_weights_shape_and_version_are_in_the_key(cli, squares, monkeypatch):
    def count(*more):
        assert cli(*squares.model, "--runtime", "openvino", "--compile-only", *more).status == 0
        return len(entries())

    assert [count(), count("--iou-threshold", 0.1), count("--image-size", 64)] == [1, 1, 2]
    squares.weights.write_bytes(squares.weights.read_bytes()[:-4] + b"\0\0\0\1")
    assert count() == 3
    monkeypatch.setattr("openvino.__version__", "next")
    assert count() == 4


def fetch(name):
    return cache.cached(
        {"name": name}, ".bin", lambda path: path.write_text(name * 5000), lambda path: path
    )


def test_the_entry_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 50_000)
    first, second = fetch("aaa"), fetch("bbb")
    for path in (first, second):
        os.utime(path, (0, 0))
    kept = [fetch("aaa"), fetch("cccc")]
    assert entries() == sorted(path.relative_to(Path.cwd()) for path in kept)


def test_a_folder_that_cannot_be_written_is_done_without(caplog):
    Path("compiled").write_text("")
    assert fetch("a").read_text() == "a" * 5000
    assert "compiled models are not cached" in caplog.text
