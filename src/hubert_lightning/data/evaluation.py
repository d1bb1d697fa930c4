"""What validation and tests see. No setting of training's has a say, so that two models' scores can be compared."""

from dataclasses import dataclass

import numpy as np

from hubert_lightning.data.masks import require_spans
from hubert_lightning.errors import UserError
from hubert_lightning.frames import VIDEO_RATE

DATA_FILE = "data.json"  # in a training folder: what was trained and validated on
MASKS, PICTURES, NOISE = range(3)  # keep an utterance's random streams apart


@dataclass(frozen=True)
class Evaluation:
    """The crops and masks of validation and tests. The defaults are those that HuBERT base trains with."""

    crop_seconds: float = 15.62
    """A longer utterance is cropped, at the same place each time."""
    mask_probability: float = 0.8
    """The share of frames that would be masked if spans never overlapped."""
    mask_span: int = 10
    """Frames in a masked span."""

    def __post_init__(self) -> None:
        require_spans(self.mask_probability, self.mask_span, "evaluation.mask")
        if not (self.mask_probability > 0 and 1 <= self.crop_seconds * VIDEO_RATE < float("inf")):
            raise UserError("data.evaluation needs a mask_probability above 0, and a crop_seconds of at least 0.04.")


def own_generators(stream: int, corpus: int, numbers: np.ndarray) -> list[np.random.Generator]:
    """One for each utterance, whose draws then depend neither on the seed nor on the rest of its pack."""
    return [np.random.default_rng([stream, corpus, number]) for number in numbers.tolist()]
