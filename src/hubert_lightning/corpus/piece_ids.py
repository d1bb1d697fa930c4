"""The ids of utterances that `prepare` cuts from a longer recording.

lecture@81.35          cut at a pause. It starts 81.35 s into the file.
lecture@81.35-90.10    a stretch of speech. Its times count from the start of `lecture`, even if that is a segment.
"""

import re

PIECE_ID = re.compile(r"(.*)@(\d+\.\d\d)", re.DOTALL)
STRETCH_ID = re.compile(r"(.*)@(\d+\.\d\d)-\d+\.\d\d", re.DOTALL)


def piece_id(recording: str, start: float) -> str:
    return f"{recording}@{start:.2f}"


def stretch_id(recording: str, start: float, end: float) -> str:
    return f"{recording}@{start:.2f}-{end:.2f}"
