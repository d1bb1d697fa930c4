"""Tones that spell words, said by two speakers who differ in their noise."""

import numpy as np
import soundfile
from inference_helpers import write_manifest
from support import tone_audio

LEXICON = "AB A B\nCD C D\nBAD B A D\nDAC D A C\n"


def write_speech(folder, name, count, seed):
    """A manifest, with a CTM file beside it."""
    rng, rows, times = np.random.default_rng(seed), [], []
    for number in range(count):
        words, speaker = rng.permutation(["ab", "cd", "bad", "dac"]), number % 2
        letters = "".join(words)
        audio = tone_audio(np.repeat(["abcd".index(letter) for letter in letters], 5), rng)
        soundfile.write(folder / f"{name}{number}.wav", audio + speaker * rng.normal(0, 0.1, len(audio)), 16_000)
        rows.append((f"{name}{number}.wav", " ".join(words), ("ann", "bob")[speaker]))
        times += [f"{name}{number} 1 {place / 10} 0.1 {letter}\n" for place, letter in enumerate(letters)]
    (folder / f"{name}.ctm").write_text("".join(times))
    return write_manifest(folder / f"{name}.tsv", rows, "path text speaker")
