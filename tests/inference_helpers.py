"""Untrained models, which suffice to show what reaches them."""

from dataclasses import asdict

import torch
from support import TINY

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary


def save_recognizer(path, settings=TINY):
    torch.manual_seed(0)
    network = Recognizer(Encoder(EncoderConfig(**settings)), Vocabulary(["", " ", "a", "b"]))
    section = {"format": "model", "version": 1, "encoder": asdict(network.encoder.config)}
    section["vocabulary"] = asdict(network.vocabulary)
    torch.save({"hubert": section, "state_dict": network.state_dict(prefix="network.")}, path)
    return path
