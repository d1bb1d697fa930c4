"""A model's last layer through the Python API, beside transformers, by size, precision and length of utterance.

    python benchmarks/features.py CORPUS [--sizes "[base, large]"] [--seconds 40]

The weights are random and shared. transformers takes one utterance at a time, since padding would change base's
result. Each side's first pass is counted, as a user's utterances all have new lengths.
"""

import copy
import tempfile

import numpy as np
import torch
import transformers
from contenders import LARGE
from jsonargparse import auto_cli
from timing import timed

import hubert_lightning
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.frames import SAMPLE_RATE

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


@torch.inference_mode()
def one_at_a_time(peer: transformers.HubertModel, waveforms: list[torch.Tensor]) -> list[torch.Tensor]:
    return [peer(each[None].to(peer.dtype)).last_hidden_state[0] for each in waveforms]


def main(corpus: str, sizes: tuple[str, ...] = ("base", "large"), seconds: int = 40) -> None:
    rng, source = np.random.default_rng(0), Corpus(corpus)
    count = np.searchsorted(source.num_samples.cumsum(), seconds * SAMPLE_RATE) + 1
    speech = torch.cat([torch.from_numpy(each.audio) for each in source.read(range(count))])[: seconds * SAMPLE_RATE]
    for size in sizes:
        peer = transformers.HubertModel(transformers.HubertConfig(**LARGE if size == "large" else {})).eval()
        with tempfile.TemporaryDirectory() as folder:
            peer.save_pretrained(folder)
            transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
            ours = copy.deepcopy(hubert_lightning.load(folder))
        for precision, dtype in PRECISIONS.items():
            peer.to(dtype)
            ours.features([speech[:SAMPLE_RATE]], precision=precision)
            one_at_a_time(peer, [speech[:SAMPLE_RATE]])
            for length in (1.5, 20.0):
                cuts = np.arange(length, seconds - length / 2, length)
                cuts += length * rng.uniform(-0.2, 0.2, len(cuts))
                waveforms = list(speech.tensor_split((cuts * SAMPLE_RATE).astype(int).tolist()))
                found, our_seconds = timed(ours.features, waveforms, precision=precision)
                expected, their_seconds = timed(one_at_a_time, peer, waveforms)
                found, expected = torch.cat(found), torch.cat(expected).float()
                if peer.config.do_stable_layer_norm:  # transformers' output comes after the closing norm
                    found = ours.norm(found).detach()
                print(
                    f"{size}, {precision}, {length} s utterances: ours {seconds / our_seconds:.1f}x real time, "
                    f"transformers {seconds / their_seconds:.1f}x; {their_seconds / our_seconds:.2f}x, "
                    f"{(found - expected).norm() / expected.norm():.1e} apart",
                    flush=True,
                )


if __name__ == "__main__":
    auto_cli(main)
