"""Score the units of a run's encoder as it was before training, with the same clustering as its `final` units.

python benchmarks/untrained.py RUN PHONES
"""

import tempfile
from pathlib import Path

import torch
from jsonargparse import auto_cli

import hubert_lightning
from hubert_lightning.checkpoint.format import ENCODER_PREFIX, read_checkpoint
from hubert_lightning.evaluation.quality import evaluate
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.codebook import read_header
from hubert_lightning.units.label import label


def main(run: Path, phones: Path) -> None:
    """Every layer is scored, so that the untrained encoder has its best chance."""
    settings, config = (
        read_header(run / "final/units/codebook.safetensors")["settings"],
        hubert_lightning.load(run).config,
    )
    options = {name: settings[name] for name in ("clusters", "sample")} | {
        "standardize": settings["features"]["standardize"]
    }
    torch.manual_seed(0)
    weights = {ENCODER_PREFIX + name: tensor for name, tensor in Encoder(config).state_dict().items()}
    with tempfile.TemporaryDirectory() as name:
        torch.save(read_checkpoint(run / "round1/model.ckpt") | {"state_dict": weights}, f"{name}/untrained.ckpt")
        for layer in range(1, config.layers + 1):
            codebook, labels = Path(name, f"codebook{layer}"), Path(name, f"labels{layer}")
            cluster(str(run / "corpus/train"), codebook, f"{name}/untrained.ckpt", layer, **options)
            label(str(run / "corpus/valid"), codebook, labels)
            print(f"layer {layer}: PNMI {evaluate(str(labels), phones)['pnmi']:.3f}", flush=True)


if __name__ == "__main__":
    auto_cli(main)
