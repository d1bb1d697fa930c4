"""`hubert info`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.summary import describe
from hubert_lightning.errors import UserError


def info(path: str, verify: bool = False) -> dict[str, Any]:
    """Describe a corpus, a label set, a codebook or a model.

    Args:
        path: Its folder, file, URL or name.
        verify: Reread every shard of a corpus or label set, and compare it with its checksum.
    """
    for kind in (Corpus, LabelSet):
        if kind.exists(path):
            shards = kind(path)
            shards.check(reread=verify)
            names = ("frame_rate", "used_units", "entropy_bits", "settings")
            facts = describe(shards) if isinstance(shards, Corpus) else {name: shards.header[name] for name in names}
            return {"kind": kind.kind, "fingerprint": shards.fingerprint, "utterances": len(shards), **facts}
    if verify or Path(path, ".receipts").exists():
        raise UserError(f"{path} is not a finished corpus or label set. Run the command that makes it again.")
    return _describe_file(path)


def _describe_file(path: str) -> dict[str, Any]:
    from hubert_lightning.interop.loading import load_network  # torch loads only from here on
    from hubert_lightning.models.autoencoder import Bottleneck
    from hubert_lightning.units.codebook import is_safetensors, read_header

    if is_safetensors(Path(path)):
        header = read_header(Path(path))
        return {
            "kind": "codebook",
            "fingerprint": header["fingerprint"],
            **header["fit"],
            "settings": header["settings"],
        }
    encoder = load_network(path)
    return {
        "kind": "autoencoder" if isinstance(encoder, Bottleneck) else "model",
        "parameters": sum(each.numel() for each in encoder.parameters()),
        "encoder": asdict(encoder.config),
    }
