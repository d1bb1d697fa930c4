"""Transcribing and fine-tuning, beside transformers.

python benchmarks/recognition.py transcribe LIBRISPEECH_FOLDER
python benchmarks/recognition.py finetune TRANSCRIBED_CORPUS
python benchmarks/recognition.py language_model MODEL MANIFEST ARPA
python benchmarks/recognition.py memory LIBRISPEECH_FOLDER MODEL
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from jsonargparse import auto_cli
from timing import HUBERT, hubert_json, run

MODEL = "facebook/wav2vec2-base-960h"
PEER = """
import sys, soundfile, torch, transformers
name, dtype, *files = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForCTC.from_pretrained(name, dtype=getattr(torch, dtype))
for file in files:
    audio = processor(soundfile.read(file, dtype="float32")[0], sampling_rate=16000, return_tensors="pt").input_values
    with torch.inference_mode():
        print(file, processor.decode(model(audio.to(model.dtype)).logits[0].argmax(1)), sep="\\t")
"""
WAYS = {
    "ours, defaults": [*HUBERT, "transcribe", MODEL],
    "transformers, fp32 (its default)": [sys.executable, "-c", PEER, MODEL, "float32"],
    "ours, fp32": [*HUBERT, "transcribe", "--precision=fp32", MODEL],
    "transformers, bf16": [sys.executable, "-c", PEER, MODEL, "bfloat16"],
    "ours, fp32, 120 s at once": [*HUBERT, "transcribe", "--precision=fp32", "--batch-seconds=120", MODEL],
}


def transcribe(folder: Path, ways: tuple[int, ...] = (0, 1, 2, 3, 4), files: int | None = None) -> None:
    """Whole processes, start-up included."""
    said = dict(line.split(" ", 1) for path in folder.rglob("*.trans.txt") for line in path.read_text().splitlines())
    paths = sorted(folder.rglob("*.flac"))[:files]
    audio_seconds = sum(soundfile.info(path).duration for path in paths)
    for name, command in (list(WAYS.items())[way] for way in ways):
        output, seconds, _ = run(*command, *paths)
        edits = jiwer.process_words(
            [said[path.stem] for path in paths], [line.split("\t")[1] for line in output.splitlines()]
        )
        errors = edits.substitutions + edits.deletions + edits.insertions
        words = edits.substitutions + edits.deletions + edits.hits
        print(
            f"{name}: {seconds:.1f} s, {audio_seconds / seconds:.1f}x real time, {errors} errors in {words} words",
            flush=True,
        )


def finetune(corpus: str, seconds: float = 40.0, rounds: int = 3, only: str = "") -> None:
    """The unfrozen base step in bf16 with the 10 h preset's masks, on neighbours in length order, taking turns.

    In one process, transformers also gains from our allocator settings. `--only ours` and `--only eager` time each
    as it ships.
    """
    import torch
    import transformers

    from hubert_lightning.data.transcripts import TranscriptData
    from hubert_lightning.models.config import EncoderConfig
    from hubert_lightning.models.encoder import Encoder
    from hubert_lightning.models.recognizer import Recognizer
    from hubert_lightning.system.devices import choose_devices
    from hubert_lightning.tasks.recognition import Recognition

    if only in ("", "ours"):
        choose_devices("cpu")
    data, task = TranscriptData(train=corpus), Recognition(freeze_steps=0)
    rates = {"input_dropout": 0, "dropout": 0, "attention_dropout": 0, "ffn_dropout": 0.1, "layer_drop": 0}
    task.network = Recognizer(Encoder(EncoderConfig(frontend_grad_scale=0, **rates)), data.vocabulary)
    settings = {"hidden_dropout": 0, "attention_dropout": 0, "final_dropout": 0, "layerdrop": 0, "mask_time_prob": 0.65}
    settings |= {"mask_feature_prob": 0.5, "mask_feature_length": 64, "vocab_size": len(data.vocabulary.symbols)}
    peers = {
        kind: transformers.HubertForCTC(transformers.HubertConfig(**settings, attn_implementation=kind))
        for kind in ("eager", "sdpa")
    }
    for peer in peers.values():
        peer.freeze_feature_encoder()
    models = {"ours": task, **{f"transformers, {kind} attention": peer for kind, peer in peers.items()}}
    models = {name: model for name, model in models.items() if only in name}
    optimizers = {name: torch.optim.Adam(model.parameters(), 1e-5, fused=True) for name, model in models.items()}

    lengths = data.corpora["train"][0].num_samples
    order = np.argsort(lengths)
    middle = np.searchsorted(lengths[order].cumsum(), lengths.sum() / 2)
    numbers = order[middle:][: round(seconds * 16_000 / lengths[order[middle]])]
    data.serve(task.input_spec)
    data.channel_masks = (768, *task.channel_masks)
    batch = data.join([data.read("train", 0, numbers, np.random.default_rng(0))])
    audio = torch.nn.utils.rnn.pad_sequence(batch.pack.waveforms, batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence(batch.targets.split(batch.target_lengths), True, -100)
    durations: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds + 2):
        for name, model in models.items():
            start = time.perf_counter()
            with torch.autocast("cpu", torch.bfloat16):
                loss = task.sums(batch)["loss"] if model is task else model(audio, labels=labels).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            durations[name].append(time.perf_counter() - start)
    for name, each in durations.items():
        print(f"{name}: {sum(batch.pack.num_samples) / 16_000 / statistics.median(each[2:]):.1f} audio-s/s")


def language_model(model: str, manifest: Path, lm: Path) -> None:
    """WER, greedy and with the n-gram model at the default weights."""
    for search in ([], ["--lm", lm]):
        rate = hubert_json("score", model, manifest, *search)["wer"]
        print(f"{'beam search' if search else 'greedy'}: WER {rate:.1%}", flush=True)


def memory(folder: Path, model: str, lm: Path | None = None) -> None:
    """Peak memory for one file of 5 minutes, and of an hour."""
    speech = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in sorted(folder.rglob("*.flac"))])[
        : 300 * 16_000
    ]
    for repeats in (1, 12):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with soundfile.SoundFile(file.name, "w", 16_000, 1) as audio:
                for _ in range(repeats):
                    audio.write(speech)
            _, seconds, peak = run(*HUBERT, "transcribe", model, file.name, *(["--lm", lm] if lm else []))
        print(f"{5 * repeats} minutes: {peak / 2**20:.0f} MiB, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    auto_cli([transcribe, finetune, language_model, memory])
