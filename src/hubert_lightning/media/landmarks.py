"""Following one face from picture to picture. A point is the complex number x + iy, in pixels."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from hubert_lightning.media.face_models import FAR, MESH, NEAR, load_models

MESH_SIZE = 192
MESH_MARGIN = 1.5  # the mesh model expects the face to fill two thirds of its picture
OUTER_EYE_CORNERS = 33, 263
# A detector's picture size, and for each of its grids the cells a side and the boxes per cell.
DETECTORS = {NEAR: (128, [(16, 2), (8, 6)]), FAR: (192, [(48, 1)])}
MOST_FACES = 4
PATIENCE_FRAMES = 25  # how long a lost face is waited for before another may take its place


class Square(NamedTuple):
    centre: complex
    side: complex
    """Its top edge, from left to right, which gives both size and tilt."""


def cut(picture: np.ndarray, square: Square, size: int, mode: str = "RGB") -> np.ndarray:
    """`size` by `size` pixels from a (height, width, 3) picture; black where the square leaves it."""
    shrink = max(1, int(abs(square.side) / size))  # averaging first keeps a large face from aliasing
    reach = (abs(square.side.real) + abs(square.side.imag)) / 2 + 2 * shrink
    (top, bottom), (left, right) = (
        (min(max(int(middle - reach), 0), length - 1), max(int(middle + reach), 1))
        for middle, length in zip((square.centre.imag, square.centre.real), picture.shape, strict=False)
    )
    region = Image.fromarray(picture[top:bottom, left:right]).convert(mode).reduce(shrink)
    step = square.side / size / shrink
    corner = (square.centre - square.side * (1 + 1j) / 2 - complex(left, top)) / shrink
    matrix = step.real, -step.imag, corner.real, step.imag, step.real, corner.imag
    return np.asarray(region.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))


class Tracker:
    """Looks where the face was in the last picture, and searches the whole picture only when that fails."""

    def __init__(self) -> None:
        self._models = load_models()
        self._square: Square | None = None
        self._lost_frames = 0
        self._alone = True

    def find(self, picture: np.ndarray) -> np.ndarray | None:
        """The (468,) points of the face's mesh."""
        points = self._mesh(picture, self._square) if self._square and not self._lost_frames else None
        if points is None:
            points = self._search(picture)
        if points is None:
            self._lost_frames += 1
        else:
            self._square, self._lost_frames = _square_around(points), 0
        return points

    def _search(self, picture: np.ndarray) -> np.ndarray | None:
        """The largest face at first; later the one nearest to where the face was lost."""
        last = self._square
        for detector in DETECTORS:
            squares = self._detect(picture, detector)
            squares.sort(key=lambda square: abs(square.centre - last.centre) if last else -abs(square.side))
            alone = len(squares) == 1
            # A lone face that turns up elsewhere is a cut between shots. In company, it is somebody else.
            if last and self._lost_frames < PATIENCE_FRAMES and not (alone and self._alone):
                squares = [square for square in squares if abs(square.centre - last.centre) < abs(last.side) / 2]
                alone = self._alone
            for square in squares:
                rough = self._mesh(picture, square)
                if rough is not None and (points := self._mesh(picture, _square_around(rough))) is not None:
                    self._alone = alone
                    return points
        return None

    def _mesh(self, picture: np.ndarray, square: Square) -> np.ndarray | None:
        points, logit = self._models[MESH](cut(picture, square, MESH_SIZE) * np.float32(1 / 255))
        if not logit.item() > 0:
            return None
        return square.centre + square.side * (points.reshape(-1, 3) @ [1, 1j, 0] / MESH_SIZE - (1 + 1j) / 2)

    def _detect(self, picture: np.ndarray, detector: str) -> list[Square]:
        size, grids = DETECTORS[detector]
        height, width = picture.shape[:2]
        whole = Square(complex(width, height) / 2, max(width, height))
        boxes, logits = self._models[detector](cut(picture, whole, size) * np.float32(2 / 255) - 1)
        anchors = np.concatenate([_cell_centres(cells).repeat(count) for cells, count in grids])
        # A row is the box's centre and size, then the eyes and four more points, all from its cell's centre.
        offsets = boxes.reshape(len(anchors), -1, 2) @ [1, 1j] * whole.side / size
        centres, logits = whole.centre + anchors * whole.side + offsets[:, 0], logits.ravel()
        squares: list[Square] = []
        while len(squares) < MOST_FACES and logits[best := logits.argmax()] > 0:
            _, extent, right_eye, left_eye = offsets[best, :4]
            length = max(extent.real, extent.imag, 1)
            squares.append(Square(centres[best], MESH_MARGIN * length * _direction(left_eye - right_eye)))
            logits[abs(centres - centres[best]) < length / 2] = -math.inf
        return squares


def _cell_centres(cells: int) -> np.ndarray:
    """(cells * cells,) row by row, in a unit square around 0."""
    line = (np.arange(cells) + 0.5) / cells - 0.5
    return (line + 1j * line[:, None]).ravel()


def _square_around(points: np.ndarray) -> Square:
    tilt = _direction(points[OUTER_EYE_CORNERS[1]] - points[OUTER_EYE_CORNERS[0]])
    level = points / tilt
    low, high = complex(level.real.min(), level.imag.min()), complex(level.real.max(), level.imag.max())
    return Square((low + high) / 2 * tilt, MESH_MARGIN * max((high - low).real, (high - low).imag) * tilt)


def _direction(vector: complex) -> complex:
    return vector / abs(vector) if vector else 1
