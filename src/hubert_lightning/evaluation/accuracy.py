"""Frame accuracy as Mitra, Vergyri and Franco (2016) measure it: units are read as phones on speech held out."""

from collections.abc import Sequence

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.system.files import fingerprint

MAPPING_SHARE = 0.2


def mapping_part(ids: Sequence[str], share: float) -> np.ndarray:
    """(utterances,) True for those that P(phone | unit) is estimated on.

    A digest of the id decides, so every set of units for the same audio is scored on the same utterances.
    """
    if not 0 < share < 1:
        raise UserError(f"The mapping share must lie between 0 and 1, not {share}.")
    count = min(len(ids) - 1, max(1, round(share * len(ids))))
    return np.argsort(np.argsort([fingerprint(name) for name in ids], kind="stable")) < count


def frame_accuracy(mapping: np.ndarray, held_out: np.ndarray) -> dict[str, float | None]:
    """From (phones, units) counts of each part. A unit that the first lacks is read as its commonest phone."""
    if not (mapping.any() and held_out.any()):
        return {"frame_accuracy": None, "commonest_phone_accuracy": None}
    by_frequency = np.argsort(-mapping.sum(1), kind="stable")  # a tie goes to the commoner phone
    guesses = by_frequency[mapping[by_frequency].argmax(0)]
    return {
        "frame_accuracy": float(held_out[guesses, np.arange(len(guesses))].sum() / held_out.sum()),
        "commonest_phone_accuracy": float(held_out[by_frequency[0]].sum() / held_out.sum()),
    }
