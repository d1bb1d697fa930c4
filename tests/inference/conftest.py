import numpy as np
import pytest
import torch
from inference_helpers import LETTERS, ctc_arguments, relabelled, spoken
from support import hubert, write_corpus

import hubert_lightning


@pytest.fixture(scope="session")
def exact(tmp_path_factory):
    """A recogniser that names each frame's tone. Its head is solved for, as a trained one only knows its sentences."""
    folder, rng = tmp_path_factory.mktemp("exact"), np.random.default_rng(0)
    texts = ["".join(rng.choice(list(LETTERS), 12)) for _ in range(60)]
    audio = [spoken(text, rng) for text in texts]
    corpus = write_corpus(folder / "corpus", [audio[:1]], [LETTERS])
    hubert(*ctc_arguments(corpus, folder / "fit", {"trainer": {"max_steps": 1}}))
    checkpoint = torch.load(folder / "fit/model.ckpt", weights_only=True)
    symbols = checkpoint["hubert"]["vocabulary"]["symbols"]
    frames = torch.cat(hubert_lightning.load(folder / "fit").features(list(map(torch.from_numpy, audio)), layer=2))
    tones = np.repeat([symbols.index(letter) for text in texts for letter in text + " "], 6)
    solution = torch.linalg.solve(
        frames.T @ frames + torch.eye(frames.shape[1]), frames.T @ torch.eye(len(symbols))[tones]
    )
    checkpoint["state_dict"] |= {"network.head.weight": 15 * solution.T, "network.head.bias": torch.zeros(len(symbols))}
    torch.save(checkpoint, folder / "exact.ckpt")
    return folder / "exact.ckpt"


@pytest.fixture(scope="session")
def capitals(exact):
    """It writes D, A, O and N."""
    return relabelled(exact, exact.with_name("capitals.ckpt"), "DAON")
