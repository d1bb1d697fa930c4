"""Clustering and labelling a model's layer, beside the way that fairseq's scripts do it.

python benchmarks/units.py TRAIN_CORPUS VALID_CORPUS PHONES
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from sklearn.cluster import MiniBatchKMeans
from timing import hubert_json, timed
from transformers import AutoFeatureExtractor, AutoModel

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.frames import FRAME_RATE
from hubert_lightning.units.cluster import held_out_quality
from hubert_lightning.units.codebook import Codebook
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kmeans import KMeans
from hubert_lightning.units.label import label
from hubert_lightning.units.sample import draw, gather

LAYER, CLUSTERS = 6, 500
FAIRSEQ = {"init": "k-means++", "n_init": 20, "batch_size": 10_000, "max_iter": 100, "tol": 0.0}
FAIRSEQ |= {"max_no_improvement": 100, "reassignment_ratio": 0.0, "compute_labels": False}


def label_one_at_a_time(model: str, corpus: Corpus, centroids: torch.Tensor, device: str) -> np.ndarray:
    """In float32, stopping at the layer. Unlike fairseq's scripts, it is spared writing and reading the features."""
    extractor = AutoFeatureExtractor.from_pretrained(model)
    encoder = AutoModel.from_pretrained(model, num_hidden_layers=LAYER).to(device)
    centroids, units = centroids.to(device), []
    for utterance in corpus.read(range(len(corpus))):
        audio = extractor(utterance.audio, sampling_rate=16_000, return_tensors="pt").input_values.to(device)
        with torch.no_grad():
            frames = encoder(audio).last_hidden_state[0]
        units.append((centroids.square().sum(1) - 2 * frames @ centroids.T).argmin(1).cpu().numpy())
    return np.concatenate(units)


def compare_labelling(model: str, corpus: str, codebook: Path, labels: Path, device: str) -> None:
    """Each side's time includes loading its model and decoding, and ours writing the labels too."""
    audio = Corpus(corpus)
    _, ours = timed(label, corpus, codebook, labels, device=device)
    expected, theirs = timed(label_one_at_a_time, model, audio, Codebook.load(codebook).centroids, device)
    found = np.concatenate([each.units for each in LabelSet(labels).read(range(len(audio)))])
    seconds = audio.header["seconds"]
    print(
        f"labelling: ours {seconds / ours:.1f}x real time, "
        f"transformers {seconds / theirs:.1f}x; "
        f"{theirs / ours:.2f}x, with {np.mean(found == expected):.2%} of units equal",
        flush=True,
    )


def compare_kmeans(model: str, corpus: str, hours: float, device: str = "cpu") -> None:
    features = open_features(model, LAYER, standardized=False)
    draws = draw([Corpus(corpus)], Sampling(), round(hours * 3600 * FRAME_RATE), 0, FRAME_RATE)
    fitted, held_out = gather(draws, features, torch.device(device), "auto", threads=0)
    (centroids, _), ours = timed(KMeans(CLUSTERS).fit, fitted, torch.device(device))
    peer, theirs = timed(MiniBatchKMeans(CLUSTERS, random_state=0, **FAIRSEQ).fit, fitted.cpu().numpy())
    errors = [
        held_out_quality(held_out, torch.as_tensor(each))["held_out_error"]
        for each in (centroids, peer.cluster_centers_)
    ]
    print(
        f"k-means on {tuple(fitted.shape)}: ours {ours:.1f} s, scikit-learn {theirs:.1f} s; {theirs / ours:.2f}x, "
        f"with held-out error {errors[0] / errors[1] - 1:+.2%}",
        flush=True,
    )


def main(
    train: str,
    valid: str,
    phones: str,
    model: str = "facebook/wav2vec2-base-960h",
    hours: float = 0.5,
    kmeans: bool = True,
) -> None:
    """Fit on `hours` of TRAIN; label and score VALID."""
    with tempfile.TemporaryDirectory() as folder:
        codebook, labels = Path(folder, "codebook"), Path(folder, "labels")
        hubert_json(
            "cluster", train, codebook, "--features", model, "--layer", LAYER, "--clusters", CLUSTERS, "--sample", hours
        )
        compare_labelling(model, valid, codebook, labels, "cpu")
        print(f"PNMI: {hubert_json('evaluate', labels, '--phones', phones)['pnmi']:.3f}", flush=True)
    if kmeans:
        compare_kmeans(model, train, hours)


if __name__ == "__main__":
    auto_cli(main)
