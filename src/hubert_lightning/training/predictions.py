"""Writing what `hubert predict` finds."""

import sys
from typing import Any

from lightning import Callback, Trainer
from torch import distributed


class PredictionWriter(Callback):
    """Prints a line per utterance: its id, a tab and the prediction. Rank 0 prints for all, so lines stay whole."""

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: dict[str, str], *_: Any, **__: Any
    ) -> None:
        shares: list[Any] = [outputs] * trainer.world_size
        if trainer.world_size > 1:
            distributed.all_gather_object(shares, outputs)
        if trainer.is_global_zero:
            sys.stdout.writelines(f"{name}\t{text}\n" for share in shares for name, text in share.items())
