"""--download, against a server of our own."""

import hashlib
import io
import json
import time
import zipfile
from pathlib import Path

import cv2
import pytest

from detection import InputError
from detection.data import coco_download as coco
from detection.models.yolov4 import published as weights
from detection.utils import transfer
from detection.utils.transfer import Remote, download
from tests.support.checks import noise
from tests.support.server import FileServer

DATA = noise(200_000).tobytes()
TARGET = Path("got", "file")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(transfer, "RETRY_PAUSES", (0, 0, 0))
    server = FileServer()
    server.files["/file"] = DATA
    server.remote = Remote(f"{server.url}/file", len(DATA), hashlib.sha256(DATA).hexdigest())
    yield server
    server.stop()


@pytest.mark.parametrize("written", ["p%40ss%2Fword", "p@ss/word"])
def test_a_password_logs_in_and_goes_nowhere_else(server, written):
    remote = Remote(server.url.replace("//", f"//name:{written}@") + "/file")
    server.faults = [401, ("move", "/file")]
    with pytest.raises(InputError, match=f"Cannot download {server.url}/file: .* 401") as refusal:
        download(remote, TARGET)
    assert written not in str(refusal.value)
    download(remote, TARGET)
    assert TARGET.read_bytes() == DATA
    assert server.logins[1:] == ["Basic bmFtZTpwQHNzL3dvcmQ=", None]


@pytest.mark.parametrize("resumes", [True, False])
def test_breaks_and_server_errors_are_retried(server, resumes):
    server.resumes, server.faults = resumes, [503, ("cut", 1000), 429, ("cut", 70_000)]
    download(server.remote, TARGET)
    assert (TARGET.read_bytes(), list(TARGET.parent.iterdir())) == (DATA, [TARGET])
    assert server.requests[-1][1] == f"bytes={71_000 if resumes else 70_000}-"


@pytest.mark.parametrize(("header", "pauses"), [("7", [7]), ("soon", [])])
def test_the_servers_retry_after_is_kept_to(server, monkeypatch, header, pauses):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    server.faults = [("wait", header)]
    download(server.remote, TARGET)
    assert [seconds for seconds in slept if seconds] == pauses
    assert TARGET.read_bytes() == DATA


def test_a_wait_of_hours_is_left_to_the_user(server):
    server.faults = [("wait", "7200")]
    with pytest.raises(InputError, match=r"429.*a wait of 120 minutes"):
        download(server.remote, TARGET)


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_run_goes_on_unless_the_file_has_changed(server, changed):
    server.faults = [("cut", 1000), 500, 500, 500]
    with pytest.raises(InputError, match=r"500.*the next run resumes it"):
        download(server.remote, TARGET)
    assert not TARGET.exists()
    server.files["/file"] = DATA[::-1] if changed else DATA
    download(Remote(server.remote.url), TARGET)
    assert (TARGET.read_bytes(), server.requests[-1][1]) == (server.files["/file"], "bytes=1000-")


@pytest.mark.parametrize(
    ("served", "message"),
    [
        (b"<html>Sign in</html>", "has 20 bytes, not the published 200,000"),
        (DATA[::-1], "has the SHA-256"),
        (None, "404"),
    ],
    ids=["size", "checksum", "absent"],
)
def test_the_wrong_file_is_not_kept(server, served, message):
    server.files = {"/file": served} if served else {}
    with pytest.raises(InputError, match=message):
        download(server.remote, TARGET)
    assert (list(TARGET.parent.iterdir()), len(server.requests)) == ([], 1)


def test_offline_says_where_to_put_the_file(server):
    server.stop()
    with pytest.raises(InputError, match=r"are you offline\?.*put it at got.file"):
        download(server.remote, TARGET)


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.fixture
def published(server, squares, monkeypatch):
    """Serves the square detector and its dataset as if they were the published ones."""
    content = json.loads(squares.annotations.read_text())
    images = {}
    for image in content["images"]:
        pixels = cv2.imread(squares.images / image["file_name"])
        image["file_name"] = f"{image['id']:012}.jpg"
        images[f"val2017/{image['file_name']}"] = cv2.imencode(".png", pixels)[1].tobytes()
    stray = {"../../stray": "", "annotations/instances_train2017.json": ""}
    server.files = {
        "/v1/squares.weights": squares.weights.read_bytes(),
        "/annotations/annotations_trainval2017.zip": zipped(
            stray | {coco.ANNOTATIONS: json.dumps(content)}
        ),
        "/zips/val2017.zip": zipped(stray | images),
        **{f"/{name}": data for name, data in images.items()},
    }
    remote = Remote("v1/squares.weights", squares.weights.stat().st_size)
    monkeypatch.setitem(weights.PUBLISHED, "squares.weights", remote)
    return [
        *("--config", squares.cfg, "--class-name-path", squares.names),
        *("download.weights_url", server.url, "download.coco_url", server.url),
    ]


def test_download_is_the_whole_way_to_a_score(cli, server, published, tmp_path, monkeypatch):
    assert (cli(*published, "--limit", 1).record["accuracy"], server.requests) == (None, [])

    result = cli(*published, "--download", "--limit", 2)
    assert result.record["accuracy"]["ap"] == pytest.approx(1)
    assert len(list(Path("data").rglob("*.jpg"))) == 2
    result = cli(*published)
    assert result.status == 2
    assert "Add --download to fetch" in result.err

    monkeypatch.setattr(coco, "MOST_SINGLE_IMAGES", 2)
    assert cli(*published, "--download").record["accuracy"]["images"] == 5
    assert server.requests[-1][0] == "/zips/val2017.zip"
    others = [path for path in Path("data").rglob("*.*") if path.suffix != ".jpg"]
    assert others == [Path("data/coco", coco.ANNOTATIONS)]
    assert not list(tmp_path.parent.rglob("stray"))

    server.requests.clear()
    assert (cli(*published, "--download").status, server.requests) == (0, [])


def test_a_login_page_in_place_of_the_archive(cli, server, published):
    server.files["/annotations/annotations_trainval2017.zip"] = b"<html>Sign in</html>"
    result = cli(*published, "--download")
    assert (result.status, list(Path("data").rglob("*.*"))) == (2, [])
    assert "is not the expected archive" in result.err


def test_a_model_without_published_weights(cli, server):
    result = cli("--config", "yolov4_p7", "--download", "download.weights_url", server.url)
    assert (result.status, server.requests) == (2, [])
    assert "no URL for" in result.err
