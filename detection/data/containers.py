"""Telling a truncated video from a whole one, by the lengths that its container states.

The number of frames cannot tell: most containers store only a duration, which also covers the
sound, and says nothing of a variable frame rate. An MP4 may hide frames with an edit list.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_BOXES = (b"ftyp", b"moov", b"moof", b"mdat", b"wide", b"free", b"skip")
_MATROSKA, _ASF = b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"
_BLANK_BYTES = 8192  # more than the padding of a packet
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675  # Matroska's elements that hold the frames


def is_broken(path: Path) -> bool:
    """Whether a part of the file ends early or is blank. An MPEG stream states no lengths."""
    with path.open("rb") as file:
        size, start = file.seek(0, os.SEEK_END), _read(file, 0, 8)
        if start[4:] in _BOXES:
            # What follows the last box, such as a camera's own data, is not the video's.
            return any(end > size and kind in _BOXES for kind, end in _boxes(file, size))
        checks = {
            _MATROSKA: _is_whole_matroska,
            b"RIFF": _is_whole_avi,
            _ASF: _is_whole_asf,
            b"FLV\x01": _is_whole_flv,
        }
        return start[:4] in checks and not checks[start[:4]](file, size)


def counts_frames(path: Path) -> bool:
    """Whether a video is an MP4 or MOV that lists all of its frames, unlike a fragmented one."""
    with path.open("rb") as file:
        kinds = {kind for kind, _ in _boxes(file, file.seek(0, os.SEEK_END))}
    return b"moov" in kinds and b"moof" not in kinds


def ends_blank(path: Path) -> bool:
    """Whether a file ends in zeros, as an unfinished download does that reserved its space."""
    with path.open("rb") as file:
        return not any(_read(file, max(file.seek(0, os.SEEK_END) - _BLANK_BYTES, 0), _BLANK_BYTES))


def _boxes(file: IO[bytes], size: int) -> Iterator[tuple[bytes, int]]:
    """Yields the type and the end of each of an MP4's outermost boxes."""
    offset = 0
    while offset + 8 <= size:
        header = _read(file, offset, 16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length or size - offset
        if length < 8:
            return
        offset += length
        yield header[4:8], offset


def _is_whole_matroska(file: IO[bytes], size: int) -> bool:
    offset, end = 0, size
    while offset < end:
        header = _read(file, offset, 12).ljust(12, b"\0")
        id_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return False
        unknown = (1 << 7 * length_bytes) - 1  # as in a live recording
        kind = int.from_bytes(header[:id_bytes])
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        offset += id_bytes + length_bytes
        if kind == _SEGMENT and length != unknown:
            end = offset + length
        if kind not in (_SEGMENT, _CLUSTER):
            offset += length
    return offset <= size


def _is_whole_avi(file: IO[bytes], size: int) -> bool:
    offset = end = 0
    while offset + 8 <= end or _read(file, offset, 4) == b"RIFF":  # a long AVI has several
        header = _read(file, offset, 8)
        kind, length = header[:4], int.from_bytes(header[4:], "little")
        if len(header) < 8 or not kind.isascii() or b"\0" in kind:
            return False
        if kind == b"RIFF":  # one that was written to a pipe has no length
            end = size if length in (0, 0xFFFFFFFF) else offset + 8 + length
        offset += 12 if kind in (b"RIFF", b"LIST") else 8 + length + length % 2
    return offset <= size + 1  # the last padding may be left out


def _is_whole_asf(file: IO[bytes], size: int) -> bool:
    header = int.from_bytes(_read(file, 16, 8), "little")
    return header < size and header + int.from_bytes(_read(file, header + 16, 8), "little") <= size


def _is_whole_flv(file: IO[bytes], size: int) -> bool:
    offset = 13
    while (header := _read(file, offset, 4))[:1] in (b"\x08", b"\x09", b"\x12"):  # the tag types
        offset += 15 + int.from_bytes(header[1:])
    # The last tag's trailing length may be left out.
    return offset <= size + 4 and header != bytes(4)


def _read(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
