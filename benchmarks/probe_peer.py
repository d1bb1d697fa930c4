"""Our probes beside s3prl's own modules, on the same features and weights: losses, gradients and five updates.

pip download --no-deps s3prl==0.4.18, and unpack it. It no longer imports as a package, so its files are loaded alone.
python benchmarks/probe_peer.py S3PRL_FOLDER MODEL CORPUS
"""

import importlib
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from jsonargparse import auto_cli
from torch import Tensor, nn

import hubert_lightning
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.batch import Batch, Examples
from hubert_lightning.frames import count_frames
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.probes import ProbedEncoder
from hubert_lightning.models.spec_augment import warp
from hubert_lightning.settings.reading import SHIPPED, read_settings
from hubert_lightning.tasks.ctc_probe import CtcProbe
from hubert_lightning.tasks.speaker_probe import SpeakerProbe

OUTPUTS, SPECIALS, UPDATES = 32, 4, 5  # s3prl's dictionary begins with four symbols of its own
PACKAGES = ("", ".upstream", ".utility", ".downstream", ".downstream.ctc", ".downstream.asr", ".downstream.voxceleb1")
UNUSED = (  # they read s3prl's corpora and score its text
    *("editdistance", "s3prl.utility.helper", "s3prl.downstream.ctc.data", "s3prl.downstream.ctc.text"),
    *("s3prl.downstream.asr.dataset", "s3prl.downstream.voxceleb1.dataset"),
)
# From the configuration files in its repository, without dropout.
LSTMS = {"total_rate": -1, "module": "LSTM", "bidirection": True, "dim": [1024, 1024], "dropout": [0, 0]}
LSTMS |= {"layer_norm": [False, False], "proj": [False, False], "sample_rate": [1, 1], "sample_style": "concat"}
DEFAULT_RATES = {"phones": 1e-2, "asr": 1e-4, "speaker": 1e-4}


def open_s3prl(folder: Path) -> None:
    for name in PACKAGES:
        sys.modules[f"s3prl{name}"] = package = ModuleType(f"s3prl{name}")
        package.__path__ = [str(folder / f"s3prl{name}".replace(".", "/"))]
    sys.modules.update({name: mock.MagicMock() for name in UNUSED})


def their_expert(task: str, width: int) -> nn.Module:
    if task == "phones":
        module = importlib.import_module("s3prl.downstream.ctc.expert")
        module.load_text_encoder.return_value = SimpleNamespace(vocab_size=OUTPUTS, pad_idx=0, eos_idx=1, decode=str)
        model = {"project_dim": 256, "zero_infinity": True, "select": "FrameLevel"}
        settings = {"corpus": {}, "text": {}, "model": model, "metric": ["per"], "metric_higher_better": False}
        return module.DownstreamExpert(width, 320, settings, "")
    if task == "asr":
        with tempfile.NamedTemporaryFile("w") as letters:
            print(*(f"s{number} 1" for number in range(OUTPUTS - SPECIALS)), sep="\n", file=letters, flush=True)
            settings = {
                "datarc": {"dict_path": letters.name, "zero_infinity": True, "decoder_args": {"decoder_type": "None"}},
                "modelrc": {"project_dim": 1024, "select": "RNNs", "RNNs": LSTMS},
            }
            return importlib.import_module("s3prl.downstream.asr.expert").DownstreamExpert(width, 320, settings, "")
    module = importlib.import_module("s3prl.downstream.voxceleb1.expert")
    module.SpeakerClassifiDataset.return_value.speaker_num = OUTPUTS
    settings = {
        "datarc": {"file_path": "", "meta_data": "", "max_timestep": 128000},
        "modelrc": {"projector_dim": 256, "select": "UtteranceLevel", "UtteranceLevel": {"pooling": "MeanPooling"}},
    }
    return module.DownstreamExpert(width, settings, "")


class Upstream(nn.Module):
    """Gives s3prl's Featurizer our encoder's states."""

    def __init__(self, states: Tensor, lengths: list[int]) -> None:
        super().__init__()
        self.states = [nn.utils.rnn.pad_sequence(state.split(lengths), batch_first=True) for state in states]

    def forward(self, _waveforms: Any) -> dict[str, list[Tensor]]:
        return {"hidden_states": self.states}

    def get_downsample_rates(self, _key: str) -> int:
        return 320


def compare(task: str, model: str, clips: list[Clip], normalize: bool) -> None:
    encoder, rate, rng = hubert_lightning.load(model), DEFAULT_RATES[task], np.random.default_rng(0)
    settings = read_settings(SHIPPED / "probes/superb.yaml")[task]["model"]
    settings |= {"learning_rates": [10 * rate, rate], "normalize_layers": normalize}
    settings.pop("augment", None)
    ours = SpeakerProbe(**settings) if task == "speaker" else CtcProbe(**settings | {"dropout": 0})
    ours.network = ProbedEncoder(encoder, ours.shape, OUTPUTS, rates=2)
    lengths = [count_frames(len(clip.audio), encoder.input_spec.frame_rate) for clip in clips]
    labels = [rng.integers(SPECIALS, OUTPUTS, () if task == "speaker" else length // 5) for length in lengths]
    examples = Examples(clips, np.zeros(sum(lengths), bool), np.hstack(labels), [""] * len(clips), seed=0)
    examples = replace(examples, texts=[""] * len(clips), target_lengths=[each.size for each in labels])
    batch = Batch.of([examples], encoder.input_spec)
    states = ours.network.states(batch.pack)
    ours.network.states = lambda _pack: states

    upstream, expert = Upstream(states, lengths), their_expert(task, encoder.config.width)
    interfaces = importlib.import_module("s3prl.upstream.interfaces")
    featurizer = interfaces.Featurizer(upstream, upstream_device="cpu", normalize=normalize)
    theirs, own = [*featurizer.parameters(), *expert.parameters()], list(ours.network.probes[1].parameters())
    for their, our in zip(theirs, own, strict=True):
        their.data.copy_(our)
    their_adam, our_adam = torch.optim.Adam(theirs, rate), ours.configure_optimizers()
    waveforms, losses, gradients = [torch.empty(320 * length) for length in lengths], [], []
    for _ in range(UPDATES):
        their_adam.zero_grad()
        features = featurizer(waveforms, upstream(waveforms))
        their_loss = expert("train", features, [each.tolist() for each in labels], batch.ids, defaultdict(list))
        their_loss.backward()
        our_adam.zero_grad()
        sums = ours.sums(batch)
        sums["loss"].backward()
        losses.append((float(sums["losses"].detach()[1] / sums["count"]), float(their_loss.detach())))
        found, expected = (torch.cat([each.grad.flatten() for each in side]) for side in (own, theirs))
        gradients.append(float((found / sums["count"] - expected).norm() / expected.norm()))
        nn.utils.clip_grad_norm_(theirs, 1)
        their_adam.step()
        ours.clip_or_skip(our_adam, sums, sums["count"].double(), ours.clip_norm)
        our_adam.step()
    print(
        f"{task}{', normalised' if normalize else ''}: first loss {losses[0][0]:.6f} and {losses[0][1]:.6f}, "
        f"last {losses[-1][0]:.6f} and {losses[-1][1]:.6f}. The first gradient differs by {gradients[0]:.0e}.",
        flush=True,
    )


def compare_warps() -> None:
    time_warp, x, worst = importlib.import_module("s3prl.downstream.specaug").TimeWarp(5), torch.randn(40, 8), 0.0
    for middle, moved in ((5, 1), (20, 25), (34, 39)):
        with mock.patch.object(torch, "randint", side_effect=[torch.tensor([middle]), torch.tensor([moved - 1])]):
            theirs = time_warp.time_warp(x[None].clone())[0]
        ours = warp(x, np.array([len(x)]), np.array([middle]), np.array([moved]))
        worst = max(worst, float((ours - theirs).abs().max()))
    print(f"The time warp differs by {worst:.0e}.")


def main(s3prl: Path, model: str, corpus: str) -> None:
    """It uses the corpus's three shortest utterances."""
    open_s3prl(s3prl)
    torch.manual_seed(0)
    audio = Corpus(corpus)
    clips = [Clip.of(each.audio, None) for each in audio.read(np.sort(audio.num_samples.argsort()[:3]))]
    for task, normalize in (("phones", False), ("phones", True), ("speaker", False), ("asr", False)):
        compare(task, model, clips, normalize)
    compare_warps()


if __name__ == "__main__":
    auto_cli(main)
