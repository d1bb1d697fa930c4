"""Mouth crops as stored: grey JPEG sheets, one frame wide, which decode several times faster than H.264."""

import io
from collections.abc import Mapping
from typing import IO

import numpy as np

from hubert_lightning.frames import MOUTH_SIZE

SHEET_FRAMES = 500  # a JPEG has at most 65,500 rows
QUALITY = 90  # a frame is a whole number of 8 by 8 blocks, so none leaks into the next


def sheet_name(number: int) -> str:
    return f"mouth{number:02d}.jpg"


def encode_sheets(frames: np.ndarray) -> dict[str, bytes]:
    """(frames, 96, 96) uint8 as tar members, by extension."""
    from PIL import Image

    sheets = {}
    for number, first in enumerate(range(0, len(frames), SHEET_FRAMES)):
        buffer = io.BytesIO()
        sheet = Image.fromarray(frames[first : first + SHEET_FRAMES].reshape(-1, MOUTH_SIZE))
        sheet.save(buffer, "JPEG", quality=QUALITY, optimize=True)
        sheets[sheet_name(number)] = buffer.getvalue()
    return sheets


def decode_sheets(sample: Mapping[str, IO[bytes]], num_frames: int, wanted: range) -> np.ndarray:
    """(wanted, 96, 96) uint8, from those sheets that hold them. Damage raises KeyError, OSError or ValueError."""
    from PIL import Image

    numbers, sheets = range(wanted.start // SHEET_FRAMES, -(-wanted.stop // SHEET_FRAMES)), []
    for number in numbers:
        try:
            sheet = Image.open(sample[sheet_name(number)], formats=["JPEG"])
        except Image.DecompressionBombError as error:
            raise ValueError(error) from None
        if sheet.size != (MOUTH_SIZE, MOUTH_SIZE * min(SHEET_FRAMES, num_frames - number * SHEET_FRAMES)):
            raise ValueError(f"{sheet_name(number)} does not have the audio's length")
        sheets.append(np.asarray(sheet).reshape(-1, MOUTH_SIZE, MOUTH_SIZE))
    return np.concatenate(sheets)[wanted.start % SHEET_FRAMES :][: len(wanted)]
