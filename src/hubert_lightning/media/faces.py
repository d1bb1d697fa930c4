"""Steady crops of the mouth from a talking face, placed as in Shi et al. 2022."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from hubert_lightning.frames import MOUTH_SIZE
from hubert_lightning.media.landmarks import Square, Tracker, cut

# The eyes' corners from left to right and the base of the nose: in the mesh, and in crop pixels on a face of the
# paper's size, whose eyes are 54 pixels apart and 42 above the nostrils.
STABLE_POINTS = [33, 133, 362, 263, 2]
MEAN_FACE = np.array([-38.5, -16, 16, 38.5, 43j])
LIPS = [61, 40, 37, 0, 267, 270, 291, 321, 314, 17, 84, 91, 78, 82, 13, 312, 308, 317, 14, 87]  # 12 outer, 8 inner
SMOOTHING_FRAMES = 6  # on either side
LONGEST_GAP_FRAMES = 25


class Placed(NamedTuple):
    picture: np.ndarray
    square: Square | None
    has_face: bool


def crop_faces(pictures: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, bool]]:
    """For each (height, width, 3) picture, a (96, 96) crop and whether the face was seen in it."""
    tracker = Tracker()
    found = ((picture, mouth_square(tracker.find(picture))) for picture in pictures)
    for picture, square, has_face in smooth(bridge_gaps(found)):
        crop = cut(picture, square, MOUTH_SIZE, "L") if square else np.zeros((MOUTH_SIZE, MOUTH_SIZE), np.uint8)
        yield crop, has_face


def mouth_square(points: np.ndarray | None) -> Square | None:
    """Scale and tilt are those of the least-squares similarity from the mean face."""
    if points is None:
        return None
    reference = MEAN_FACE - MEAN_FACE.mean()
    step = np.vdot(reference, points[STABLE_POINTS]) / np.vdot(reference, reference)
    return Square(complex(points[LIPS].mean()), complex(step) * MOUTH_SIZE)


def bridge_gaps(found: Iterable[tuple[np.ndarray, Square | None]]) -> Iterator[Placed]:
    """Across a short gap the square moves evenly, or at either end of the video stays. A long gap has none."""
    waiting: list[np.ndarray] = []
    before, gap = None, 0
    for picture, square in found:
        if square is None:
            waiting.append(picture)
            if (gap := gap + 1) > LONGEST_GAP_FRAMES:
                yield from (Placed(each, None, False) for each in waiting)
                waiting = []
            continue
        if waiting:
            path = np.linspace(before or square, square, gap + 2)[1:-1].tolist()
            yield from (Placed(each, Square(*place), False) for each, place in zip(waiting, path, strict=True))
        yield Placed(picture, square, True)
        waiting, before, gap = [], square, 0
    yield from (Placed(each, before, False) for each in waiting)


def smooth(placed: Iterable[Placed]) -> Iterator[Placed]:
    """Average scale and tilt over the neighbouring frames. The centre stays on each frame's own mouth."""
    window: deque[Placed | None] = deque(repeat(None, 2 * SMOOTHING_FRAMES), maxlen=2 * SMOOTHING_FRAMES + 1)
    for newest in chain(placed, repeat(None, SMOOTHING_FRAMES)):
        window.append(newest)
        if (middle := window[SMOOTHING_FRAMES]) is None:
            continue
        sides = [each.square.side for each in window if each and each.square]
        yield middle._replace(square=middle.square and middle.square._replace(side=sum(sides) / len(sides)))
