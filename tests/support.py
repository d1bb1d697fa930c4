"""Small corpora, and ways to run the command."""

import contextlib
import io
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from hubert_lightning.cli import main
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import UnitSequence, unit_usage
from hubert_lightning.corpus.writer import Sample, ShardWriter
from hubert_lightning.frames import HOP, SAMPLE_RATE
from hubert_lightning.media.audio import encode_flac, limit_peak, resampled_blocks
from hubert_lightning.media.decoder_base import bad_file
from hubert_lightning.media.decoders import BadAudio, open_decoder
from hubert_lightning.models.frontends.mfcc import mfcc
from hubert_lightning.models.pack import Pack
from hubert_lightning.settings.reading import merged

HUBERT = [sys.executable, "-m", "hubert_lightning"]
TONES = 4
TWO_RANKS = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
TINY = {
    "frontend_width": 16,
    "width": 32,
    "layers": 2,
    "heads": 2,
    "ffn_width": 64,
    "position_kernel": 8,
    "position_groups": 2,
}
TINY_LIPS = TINY | {"frontend": "audio-visual", "resnet_width": 4, "resnet_blocks": 1, "video_shrink": 4}
NO_DROPOUT = {"input_dropout": 0, "dropout": 0, "attention_dropout": 0, "layer_drop": 0}
TINY_RECIPE = {
    "model": {"encoder": TINY},
    "data": {"batch_seconds": 12, "pack_seconds": 6, "crop_seconds": 3},
    "trainer": {"max_steps": 4, "precision": "32-true"},
    "rounds": {
        "round1": {"targets": {"features": "mfcc", "clusters": 8}},
        "round2": {"targets": {"features": "round1", "layer": 1, "clusters": 6}},
    },
}


def read_audio(path, start=0.0, end=None):
    try:
        with open_decoder(Path(path)) as decoder:
            return limit_peak(np.concatenate(list(resampled_blocks(decoder, start, end))))
    except BadAudio as error:
        raise bad_file(path, error) from None


def mfcc_of(waveform):
    return mfcc(Pack.of([waveform], rate=100))


def write_corpus(folder, shards, texts=None, languages=("",)):
    """`shards` is a list of lists of waveforms. Utterance n gets the id `u<n>`, and languages take turns."""
    made = {"source": {"fingerprint": str(folder)}, "language": None, "transcripts": True, "max_seconds": 40}
    writer, number = ShardWriter(folder, "corpus", made), 0
    for shard, waveforms in enumerate(shards):
        samples = []
        for audio in waveforms:
            metadata = {"id": f"u{number}"} | ({"text": texts[number]} if texts else {})
            row = {"num_samples": len(audio), "language": number % len(languages)}
            samples.append(Sample({"flac": encode_flac(audio), "json": json.dumps(metadata).encode()}, row))
            number += 1
        writer.write(shard, samples)
    seconds = sum(len(audio) for waveforms in shards for audio in waveforms) / SAMPLE_RATE
    writer.seal(len(shards), {"seconds": seconds, "transcribed": len(texts or ()), "languages": list(languages)})
    return str(folder)


def write_labels(folder, corpus, sequences, num_units, codebook="known"):
    corpus = Corpus(corpus)
    writer = ShardWriter(folder, "labels", {"corpus": corpus.fingerprint, "codebook": codebook})
    for shard in range(len(corpus.shards)):
        writer.write(shard, (UnitSequence(f"u{n}", sequences[n]).to_sample() for n in corpus.utterances_of(shard)))
    counts = np.bincount(np.concatenate(sequences), minlength=num_units)
    writer.seal(len(corpus.shards), {"frame_rate": 50, "counts": counts.tolist(), **unit_usage(counts)})
    return str(folder)


def tone_audio(units, rng):
    pitches = np.repeat(np.append(400 + 700 * units, 0), HOP)[: len(units) * HOP + 80]
    return (0.3 * np.sin(2 * np.pi * np.cumsum(pitches) / SAMPLE_RATE) + rng.normal(0, 0.01, len(pitches))).astype("f4")


def tone_corpus(folder, shard_sizes, seed=0, shuffle_labels=False):
    """Tones of 20 frames each. A masked frame's unit can be told from its neighbours."""
    rng = np.random.default_rng(seed)
    sequences = [np.repeat(rng.integers(TONES, size=5), 20)[: rng.integers(40, 100)] for _ in range(sum(shard_sizes))]
    waveforms = iter([tone_audio(units, rng) for units in sequences])
    corpus = write_corpus(folder / "corpus", [[next(waveforms) for _ in range(size)] for size in shard_sizes])
    if shuffle_labels:
        sequences = [rng.integers(TONES, size=len(units)) for units in sequences]
    return corpus, write_labels(folder / "labels", corpus, sequences, TONES)


def fit_arguments(data, folder, *changes, command="fit"):
    """`hubert fit` for a tiny model, with four packs to an update."""
    config = {
        "model": {"encoder": TINY, "learning_rate": 3e-3},
        "data": {**data, "batch_seconds": 16, "pack_seconds": 4, "crop_seconds": 1.6, "min_seconds": 0, "mask_span": 4},
        "trainer": {"default_root_dir": str(folder), "max_steps": 4, "precision": "32-true", "log_every_n_steps": 1},
    }
    return [command, f"--config={json.dumps(merged(config, *changes))}"]


def spy(name, /, **arguments):
    return {"class_path": f"spies.{name}", "init_args": arguments}


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _checked(result, fails):
    assert (result.code != 0) == fails, result.err
    assert "Traceback" not in result.err, result.err
    return result


def hubert(*arguments, fails=False):
    """Run the command in this process, which spares importing torch again."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    logger = logging.getLogger("hubert_lightning")
    with (
        mock.patch.object(sys, "argv", ["hubert", *map(str, arguments)]),
        mock.patch.multiple(logger, handlers=[], propagate=True),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            code = 1 if isinstance(stop.code, str) else stop.code or 0
            print(stop.code, file=err)
    return _checked(Result(code, out.getvalue(), err.getvalue()), fails)


def refusal(*arguments):
    """The one line with which the command fails."""
    last = hubert(*arguments, fails=True).err.strip().splitlines()[-1]
    assert last.startswith("error: "), last
    return last


def hubert_process(*arguments, fails=False, launcher=HUBERT, env=None, timeout=240):
    """Run the command in a process group of its own, as several ranks and signals need."""
    command = [*launcher, *map(str, arguments)]
    environment = os.environ | (env or {})
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=timeout, process_group=0, check=False
    )
    return _checked(Result(done.returncode, done.stdout, done.stderr), fails)


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
