"""Speech in which each letter is a tone, and recognisers for it."""

import json
from dataclasses import asdict

import numpy as np
import soundfile
import torch
from support import TINY, tone_audio

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary

LETTERS = "да中文 "  # each sounds as a tone of its own
WORDS = ["да", "中文", "ад", "文д"]
CTC = {"task": "ctc", "model": {"freeze_steps": 0, "channel_mask_probability": 0, "regularisation": {"layer_drop": 0}}}


def spoken(text, rng):
    return tone_audio(np.repeat([LETTERS.index(letter) for letter in text + " "], 6), rng)


def ctc_arguments(corpus, folder, *changes):
    config = {
        "model": {"encoder": TINY | {"frontend": "filterbank", "frontend_width": 40}, "learning_rate": 1e-2},
        "data": {"train": corpus, "valid": corpus, "batch_seconds": 4, "pack_seconds": 4, "mask_probability": 0},
        "trainer": {
            "default_root_dir": str(folder),
            "max_steps": 150,
            "val_check_interval": 10,
            "precision": "32-true",
        },
    }
    return ["fit", *(f"--config={json.dumps(each)}" for each in (CTC, config, *changes))]


def relabelled(model, path, letters):
    """The same model, writing other letters for the same four tones."""
    checkpoint = torch.load(model, weights_only=True)
    vocabulary = checkpoint["hubert"]["vocabulary"]
    renamed = dict(zip(LETTERS[:4], letters, strict=True))
    vocabulary["symbols"] = [renamed.get(symbol, symbol) for symbol in vocabulary["symbols"]]
    torch.save(checkpoint, path)
    return path


def write_spoken(path, text, letters="DAON"):
    """`text` is in the letters of a `relabelled` model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    audio = spoken(text.translate(str.maketrans(letters, LETTERS[:4])), np.random.default_rng(0))
    soundfile.write(path, audio, 16_000)
    return path


def write_manifest(path, rows, columns="path text"):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [columns.split(), *rows]))
    return path


def save_recognizer(path, settings=TINY):
    """Untrained, which suffices to show what reaches it."""
    torch.manual_seed(0)
    network = Recognizer(Encoder(EncoderConfig(**settings)), Vocabulary(["", " ", "a", "b"]))
    section = {"format": "model", "version": 1, "encoder": asdict(network.encoder.config)}
    section["vocabulary"] = asdict(network.vocabulary)
    torch.save({"hubert": section, "state_dict": network.state_dict(prefix="network.")}, path)
    return path
