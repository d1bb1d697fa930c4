"""Finding the files within one that was joined from several, as by `cat`. Decoders stop after the first of them."""

import mmap
import re

Contents = bytes | mmap.mmap

SHORTEST_PART = 256  # starts that lie closer are headers of one file, such as those of an Ogg's tracks
# How a file of each kind starts. None of these turns up in audio by chance.
STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"OggS\0\x02\0{8}",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"RIFF....WAVE",
        rb"RIFX....WAVE",
        rb"RF64....WAVE",
        rb"riff\x2e\x91\xcf\x11",
        rb"FORM....AIF[FC]",
        rb"NIST_1A\n",
        rb"\.snd\0\0[\0-\x0f].....\0\0\0",
        rb"caff\0\x01\0\0desc",
    )
]
ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0][\0-\x7f]{4}(?:[A-Z]{3}|\0{3})")
# An MP3's first frame may be empty but for flags, the number of frames and the number of bytes.
XING_HEADER = re.compile(rb"\xff...\0{9,32}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
XING_WORDS = re.compile(rb"Xing\0\0\0"), re.compile(rb"Info\0\0\0")  # a search for a fixed word is far faster
XING_REACH = 36
CHUNK_NAME = re.compile(rb"[\w ]{4}|ID3.|TAG.", re.DOTALL)


def find_parts(data: Contents) -> list[slice]:
    """Where each file lies, or nothing if there is only one."""
    if data[4:8] == b"ftyp":
        parts = _between(_mp4_starts(data), len(data))
    elif start := next((start for start in STARTS if start.match(data)), None):
        parts = _between([match.start() for match in start.finditer(data)], len(data))
    elif data[:3] == b"ID3" or data[:1] == b"\xff":
        parts = _mp3_parts(data)
    else:
        parts = []
    return parts if len(parts) > 1 else []


def tag_size(head: bytes) -> int:
    """The bytes of the ID3v2 tag that `head` starts with, if any."""
    return 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0


def unlisted_bytes(data: Contents) -> int:
    """What follows a WAV's last chunk and is no tag or padding, as when a recorder stops before updating the header."""
    if data[:4] != b"RIFF":
        return 0
    place = 12
    while CHUNK_NAME.match(data, place):
        size = int.from_bytes(data[place + 4 : place + 8], "little")
        place += 8 + size
        place += size % 2 and not CHUNK_NAME.match(data, place)  # not every writer pads a chunk
    return len(data) - place if re.compile(rb"[^\0]").search(data, place) else 0


def _between(starts: list[int], end: int) -> list[slice]:
    starts = [start for before, start in zip([-end, *starts], starts, strict=False) if start - before >= SHORTEST_PART]
    return [slice(*span) for span in zip(starts, [*starts[1:], end], strict=False)]


def _mp4_starts(data: Contents) -> list[int]:
    """Each box gives its size, so a long video need not be read."""
    starts, place = [], 0
    while place + 16 <= len(data):
        if data[place + 4 : place + 8] == b"ftyp":
            starts.append(place)
        size = int.from_bytes(data[place : place + 4])
        size = int.from_bytes(data[place + 8 : place + 16]) if size == 1 else size
        place += size if size >= 8 else len(data)
    return starts


def _mp3_parts(data: Contents) -> list[slice]:
    """A part begins after a tag, or at a Xing header. Tags are left out: a picture in one can pass for frames."""
    borders = [(tag.start(), tag.start() + tag_size(tag[0])) for tag in ID3_TAG.finditer(data)]
    for word in (word for pattern in XING_WORDS for word in pattern.finditer(data)):
        if header := XING_HEADER.search(data, max(0, word.start() - XING_REACH), word.start() + 16):
            borders.append((header.start(), header.start()))
    parts, start = [], 0
    for end, after in [*sorted(borders), (len(data), len(data))]:
        if end - start >= SHORTEST_PART:
            parts.append(slice(start, end))
        start = max(start, after)
    return parts
