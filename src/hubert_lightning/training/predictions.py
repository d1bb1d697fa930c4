"""Writing what `hubert predict` finds."""

import json
import sys
from typing import Any

from lightning import Callback, Trainer
from torch import distributed


class PredictionWriter(Callback):
    """Prints a line per utterance: its id, a tab and the prediction. Rank 0 prints for all, so lines stay whole."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: dict[str, str], *_: Any, **__: Any
    ) -> None:
        shares: list[Any] = [outputs] * trainer.world_size
        if trainer.world_size > 1:
            distributed.all_gather_object(shares, outputs)
        if trainer.is_global_zero:
            for name, text in (row for share in shares for row in share.items()):
                line = json.dumps({"id": name, "prediction": text}) if self.as_json else f"{name}\t{text}"
                sys.stdout.write(f"{line}\n")
