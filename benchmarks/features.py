"""A model's last layer through the Python API, beside transformers, by size, precision and length of utterance.

    python benchmarks/features.py CORPUS [--sizes "[base, large]"] [--seconds 30]

The weights are random and shared. transformers takes one utterance at a time, since padding would change base's
result; for large it also tries one padded batch, and the faster counts. Each side is timed twice, in alternate order.
"""

import copy
import tempfile
from functools import partial

import numpy as np
import torch
import transformers
from contenders import LARGE
from jsonargparse import auto_cli
from timing import timed
from torch.nn.utils.rnn import pad_sequence

import hubert_lightning
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.frames import SAMPLE_RATE

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


@torch.inference_mode()
def one_at_a_time(peer: transformers.HubertModel, waveforms: list[torch.Tensor]) -> list[torch.Tensor]:
    return [peer(each[None].to(peer.dtype)).last_hidden_state[0] for each in waveforms]


@torch.inference_mode()
def padded(peer: transformers.HubertModel, waveforms: list[torch.Tensor]) -> torch.Tensor:
    audio, real = (pad_sequence(list(each), True) for each in (waveforms, map(torch.ones_like, waveforms)))
    return peer(audio.to(peer.dtype), real.long()).last_hidden_state


def cut(speech: torch.Tensor, seconds: float, rng: np.random.Generator) -> list[torch.Tensor]:
    step = seconds * SAMPLE_RATE
    places = np.arange(step, len(speech) - step / 2, step)
    places += step * rng.uniform(-0.15, 0.15, len(places))
    return list(speech.tensor_split(places.astype(int).tolist()))


def main(corpus: str, sizes: tuple[str, ...] = ("base", "large"), seconds: int = 30) -> None:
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
            ways = [partial(ours.features, precision=precision), partial(one_at_a_time, peer)]
            ways += [partial(padded, peer)] * (size == "large")
            for length in (1.5, 30):
                outputs, durations = {}, dict.fromkeys(ways, 0.0)
                for order in (ways, ways[::-1]):
                    waveforms = cut(speech, length, rng)
                    for way in order:
                        outputs[way], taken = timed(way, waveforms)
                        durations[way] += taken
                found, expected = (torch.cat(outputs[way]).float() for way in ways[:2])
                found = ours.norm(found).detach() if size == "large" else found  # the peer's is after the closing norm
                our_rate, *rates = (2 * seconds / each for each in durations.values())
                print(
                    f"{size}, {precision}, {length} s utterances: ours {our_rate:.1f}x real time, "
                    f"transformers {max(rates):.1f}x; {our_rate / max(rates):.2f}x, "
                    f"{(found - expected).norm() / expected.norm():.1e} apart",
                    flush=True,
                )


if __name__ == "__main__":
    auto_cli(main)
