"""Downloading one file: with progress, resumed after a break, and checked before it counts."""

import base64
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes

import urllib3

from detection._version import __version__
from detection.utils.errors import InputError, notify, without_credentials
from detection.utils.files import sha256_of
from detection.utils.progress import progress_bar

RETRY_PAUSES = (1.0, 2.0, 4.0)  # their number, and the first as the factor of urllib3's backoff
_LONGEST_WAIT = 600  # seconds of a Retry-After
_TIMEOUT_SECONDS = 30
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Remote:
    address: str = field(repr=False)  # it may hold a password
    size: int | None = None
    sha256: str | None = None

    @property
    def url(self) -> str:
        """The address as it may be shown."""
        return without_credentials(self.address)

    def request(self, headers: dict[str, str]) -> urllib.request.Request:
        """Logs in by HTTP's Basic scheme, if the address has credentials."""
        scheme, _, shown = self.url.partition("://")
        login, _, rest = self.address.removeprefix(f"{scheme}://").rpartition(f"@{shown}")
        if not login:
            return urllib.request.Request(self.address, headers=headers)
        request = urllib.request.Request(self.url + rest, headers=headers)
        token = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:"))
        # Not passed on in a redirect, which may lead to another host.
        request.add_unredirected_header("Authorization", f"Basic {token.decode()}")
        return request


class _TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.headers = headers  # of the server's answer


def download(
    remote: Remote,
    target: Path,
    check: Callable[[Path], object] | None = None,
    *,
    progress: bool = True,
) -> None:
    """Downloads a file, with retries. `target` appears only once it is complete and verified.

    `check` gets the finished file, and may raise InputError to reject it.
    """
    if not remote.url.startswith(("https://", "http://")):
        raise InputError(
            f"Cannot download {remote.url}: the address must begin with https:// or http://."
        )
    partial = target.with_name(f"{target.name}.part")
    version = target.with_name(f"{target.name}.part-version")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _fetch_with_retries(remote, target, partial, version, progress)
        try:
            _verify(remote, partial, check)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
            version.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Free some space, or set YOLOMETER_HOME to "
            "another folder."
        ) from None


def _fetch_with_retries(
    remote: Remote, target: Path, partial: Path, version: Path, progress: bool
) -> None:
    """urllib3 counts the failures and makes the pauses. It cannot resume a body, so this loops."""
    retry = fresh = urllib3.Retry(len(RETRY_PAUSES), backoff_factor=RETRY_PAUSES[0])
    furthest = _length(partial)
    while True:
        try:
            return _fetch(remote, partial, version, target.name if progress else None)
        except _TransientError as error:
            if _length(partial) > furthest:  # an attempt that gains bytes has not failed
                retry, furthest = fresh, _length(partial)
            try:
                retry = retry.increment("GET", remote.url)
            except urllib3.exceptions.MaxRetryError:
                kept = " The partial download is kept, and the next run resumes it."
                raise InputError(
                    f"Cannot download {remote.url}: {error}. Check the connection and any proxy, "
                    f"or fetch the file on another machine and put it at {target}."
                    + (kept if furthest else "")
                ) from None
            _pause(retry, error, remote.url)


def _pause(retry: urllib3.Retry, error: _TransientError, url: str) -> None:
    response = urllib3.HTTPResponse(headers=error.headers)
    try:
        seconds = retry.get_retry_after(response)
    except urllib3.exceptions.InvalidHeader:
        return retry.sleep()
    if seconds and seconds > _LONGEST_WAIT:
        raise InputError(
            f"Cannot download {url}: {error}, and asks for a wait of {seconds / 60:.0f} minutes. "
            "Try again then."
        )
    if seconds:
        notify(f"Waiting {seconds:.0f} s, as the server of {url} asks.")
    return retry.sleep(response)


def _fetch(remote: Remote, partial: Path, version: Path, label: str | None) -> None:
    headers = {"User-Agent": f"yolometer/{__version__}"}
    if have := _length(partial):
        headers["Range"] = f"bytes={have}-"
        if _length(version):  # the server sends all of a file that has changed since
            headers["If-Range"] = version.read_text(errors="ignore")
    with _open(remote, headers, partial) as response:
        resumed = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            have, total = 0, response.length
        elif resumed and int(resumed[1]) == have:
            total = int(resumed[2])
        else:
            partial.unlink(missing_ok=True)
            raise _TransientError("the server sent the wrong byte range")
        if total is not None and remote.size not in (None, total):
            raise _wrong_size(remote, total)
        tag = response.headers.get("ETag", "W/")
        version.write_text(
            response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag
        )

        bar = progress_bar(
            desc=label, initial=have, total=total or remote.size, unit="B", unit_scale=True,
            hidden=not label,
        )  # fmt: skip
        with bar, partial.open("ab" if have else "wb") as file:
            while (remote.size is None or have <= remote.size) and (chunk := _read(response)):
                have += file.write(chunk)
                bar.update(len(chunk))
        if total is not None and have < total:
            raise _TransientError(f"the connection closed after {have:,} of {total:,} bytes")


def _open(remote: Remote, headers: dict[str, str], partial: Path) -> http.client.HTTPResponse:
    url = remote.url
    try:
        return urllib.request.urlopen(remote.request(headers), timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        answer = f"the server answered {error.code} {error.reason}"
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.unlink(missing_ok=True)
        elif error.code == http.HTTPStatus.UNAUTHORIZED:
            raise InputError(
                f"Cannot download {url}: {answer}. Write NAME:PASSWORD@ before the host in the "
                "download.* key. A run's config.yaml does not keep them."
            ) from None
        elif error.code < 500 and error.code not in (408, 429):
            raise InputError(
                f"Cannot download {url}: {answer}. Check the download.* keys."
            ) from None
        raise _TransientError(answer, dict(error.headers)) from None
    except (ValueError, http.client.InvalidURL):  # its message may quote the address
        raise InputError(
            f"Cannot download {url}: it is no valid address. Check the download.* keys."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise _TransientError(
            f"the server cannot be reached ({reason}); are you offline?"
        ) from None


def _read(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read1(_CHUNK)
    except (OSError, http.client.HTTPException) as error:
        raise _TransientError(f"the connection broke ({error})") from None


def _verify(remote: Remote, partial: Path, check: Callable[[Path], object] | None) -> None:
    if remote.size not in (None, _length(partial)):
        raise _wrong_size(remote, _length(partial))
    if remote.sha256 and (digest := sha256_of(partial)) != remote.sha256:
        raise InputError(
            f"{remote.url} has the SHA-256 {digest}, not the published {remote.sha256}. "
            "It was not kept. Try again, or another source."
        )
    if check:
        check(partial)


def _wrong_size(remote: Remote, size: int) -> InputError:
    return InputError(
        f"{remote.url} has {size:,} bytes, not the published {remote.size:,}. It was not kept. "
        "Check that a proxy or a login page is not intercepting the download."
    )


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
