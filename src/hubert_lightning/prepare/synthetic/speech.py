"""A synthetic corpus in LibriSpeech's layout, with transcripts and phone times, for the demo and the tests."""

import logging
import math
import random
import shutil
from collections import defaultdict
from itertools import groupby, pairwise
from pathlib import Path

import soxr

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.media.audio import encode_flac
from hubert_lightning.prepare.synthetic.espeak import Espeak, Voice
from hubert_lightning.prepare.synthetic.sentences import make_sentence
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.files import read_json, write_json
from hubert_lightning.system.workers import worker_pool

log = logging.getLogger(__name__)

SETTINGS_FILE = "synthetic.json"
VALID_SHARE = 0.1
ACCENT = "en-us"  # one for all voices, so that they share a phone set
VARIANTS = {
    "train": "m1 f1 m2 f2 m3 f3 m4 f5 m5 Andrea m6 Annie m8 linda klatt steph klatt2 anika adam belinda Andy aunty "
    "david shelby john Alicia max michel paul quincy robert travis",
    "valid": "m7 f4 edward steph2 Michael grandma victor klatt3",
}


def synthesize(folder: Path, minutes: float, seed: int = 0) -> None:
    """Write `train/`, `valid/` and `valid.phones.ctm` into a new folder. Validation voices are not used in training."""
    if not 0 < minutes < math.inf:
        raise UserError(f"minutes is {minutes}. Give a positive number.")
    folder, settings = Path(folder).resolve(), {"minutes": minutes, "seed": seed}
    if (folder / SETTINGS_FILE).exists():
        require_same_settings(folder, read_json(folder / SETTINGS_FILE), settings)
        return
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds other files. Choose a new or empty folder.")
    log.info("Synthesising %g minutes of speech with eSpeak NG", minutes)
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with worker_pool(1) as pool:  # eSpeak repeats itself exactly only from a fresh start
        pool.submit(_write_splits, partial, minutes, seed).result()
    write_json(partial / SETTINGS_FILE, settings)
    partial.replace(folder)


def _write_splits(folder: Path, minutes: float, seed: int) -> None:
    espeak, rng = Espeak(seed), random.Random(seed)
    _write_split(espeak, rng, folder / "train", 60 * minutes * (1 - VALID_SHARE), first_speaker=100)
    phones = _write_split(espeak, rng, folder / "valid", 60 * minutes * VALID_SHARE, first_speaker=200)
    (folder / "valid.phones.ctm").write_text("".join(phones), encoding="utf-8")


def _write_split(espeak: Espeak, rng: random.Random, folder: Path, seconds: float, first_speaker: int) -> list[str]:
    """The speakers take turns until there is enough audio. Returns the CTM lines."""
    speakers = [(f"{ACCENT}+{name}", rng.randint(35, 65)) for name in VARIANTS[folder.name].split()]
    transcripts: dict[Path, list[str]] = defaultdict(list)
    ctm = []
    count = 0
    while seconds > 0:
        turn, place = divmod(count, len(speakers))
        (name, pitch), speaker = speakers[place], first_speaker + place
        voice = Voice(name, rng.randint(145, 195), pitch + rng.randint(-8, 8), rng.randint(40, 75))
        sentence = make_sentence(rng)
        audio, phones = espeak.speak(sentence + rng.choice("..?"), voice)
        duration = len(audio) / espeak.rate
        if not 2 <= duration <= 8:
            continue
        id_, chapter = f"{speaker}-1-{turn:04d}", folder / str(speaker) / "1"
        chapter.mkdir(parents=True, exist_ok=True)
        (chapter / f"{id_}.flac").write_bytes(encode_flac(soxr.resample(audio, espeak.rate, SAMPLE_RATE)))
        transcripts[chapter / f"{speaker}-1.trans.txt"].append(f"{id_} {sentence.replace(',', '').upper()}\n")
        ctm += _ctm_lines(id_, phones, duration)
        seconds -= duration
        count += 1
    for path, lines in transcripts.items():
        path.write_text("".join(lines))
    return ctm


def _ctm_lines(id_: str, phones: list[tuple[float, str]], duration: float) -> list[str]:
    marks = [*phones, (math.floor(duration * 1000) / 1000, "")]
    spans = [(start, end, name) for (start, name), (end, _) in pairwise(marks) if end > start]
    runs = [(name, list(run)) for name, run in groupby(spans, key=lambda span: span[2])]
    return [f"{id_} 1 {run[0][0]:.3f} {run[-1][1] - run[0][0]:.3f} {name}\n" for name, run in runs]
