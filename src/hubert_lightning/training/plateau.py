"""A learning rate and an end to training that follow the validation error."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hubert_lightning.errors import UserError


@dataclass(frozen=True)
class Plateau:
    """Both are functions of the errors so far: the one that training started from, and one for each epoch since."""

    hold_epochs: int = 4
    """Epochs at the first rate, whatever the error does."""
    decay: float = 0.8
    """What the rate is multiplied by."""
    decay_below: float = 0.01
    """The rate decays after an epoch in which the error fell by less than this share."""
    stop_below: float = 0.001
    """Training stops after an epoch in which the error fell by less than this share, or rose."""

    def __post_init__(self) -> None:
        if self.hold_epochs < 0 or not 0 < self.decay <= 1 or not self.stop_below <= self.decay_below:
            raise UserError(
                "model.schedule needs hold_epochs of at least 0, a decay above 0 and at most 1, "
                "and a stop_below of at most decay_below."
            )

    def rate_share(self, errors: Sequence[float]) -> float:
        return self.decay ** sum(
            fall < self.decay_below for fall in self._falls(errors)[max(0, self.hold_epochs - 1) :]
        )

    def has_ended(self, errors: Sequence[float]) -> bool:
        return any(fall < self.stop_below for fall in self._falls(errors)[self.hold_epochs :])

    @staticmethod
    def _falls(errors: Sequence[float]) -> list[float]:
        return [1 - after / before if before else 0.0 for before, after in pairwise(errors)]
