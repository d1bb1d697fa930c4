"""Another tool's model as one of our checkpoints."""

from dataclasses import asdict
from typing import Any

from hubert_lightning.checkpoint.format import FORMAT_VERSION, bare_checkpoint
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.models.predictor import Predictor
from hubert_lightning.models.recognizer import Recognizer

UNKNOWN_CODEBOOK = "unknown"  # matches no labels


def as_checkpoint(model: Source) -> dict[str, Any]:
    """A recogniser, or else an encoder with any prediction heads."""
    network: Recognizer | Predictor = model.recognizer() or model.predictor()
    settings = {"encoder": asdict(model.config)}
    description: dict[str, Any]
    if isinstance(network, Recognizer):
        description = {"task": "ctc", "vocabulary": asdict(network.vocabulary)}
    else:
        settings["objective"] = asdict(network.objective)
        sizes = [len(head.get_parameter("embeddings")) for head in network.heads]
        description = {"task": "pretrain", "targets": [{"codebook": UNKNOWN_CODEBOOK, "units": size} for size in sizes]}
    description |= {"format": "model", "version": FORMAT_VERSION, "settings": {"model": settings}, "batches": {}}
    return bare_checkpoint(description | settings, network.state_dict(prefix="network."))
