"""Span masks."""

import numpy as np

from hubert_lightning.errors import UserError


def require_spans(probability: float, span: int, name: str) -> None:
    if not 0 <= probability <= span or span < 1:
        raise UserError(f"data.{name}_span must be above 0, and {name}_probability from 0 to {name}_span.")


def span_mask(length: int, probability: float, span: int, rng: np.random.Generator, min_spans: int = 2) -> np.ndarray:
    """(length,) True under `probability * length / span` spans, which start at distinct places and may overlap.

    Each utterance is masked alone, so a short one never thins a long one's mask.
    """
    count = max(min_spans, int(probability * length / span + rng.random())) if probability > 0 else 0
    starts = rng.choice(max(length - span, count + 1), count, replace=False)
    covered = (starts[:, None] + np.arange(span)).ravel()
    mask = np.zeros(length, dtype=bool)
    mask[covered[covered < length]] = True
    return mask
