"""The label stage."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet, UnitSequence, unit_usage
from hubert_lightning.corpus.writer import Part, Sample, ShardWriter
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.clip import Clip
from hubert_lightning.system.devices import choose_devices
from hubert_lightning.system.progress import Progress
from hubert_lightning.units.codebook import Codebook
from hubert_lightning.units.reading import default_threads, read_ahead


def label(
    corpus: str,
    codebook: Path,
    labels: Path,
    device: str = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
    part: Part | None = None,
) -> LabelSet | None:
    """Give every frame of a corpus its unit. Run it again to continue.

    Args:
        corpus: A prepared corpus.
        codebook: A codebook from `hubert cluster`.
        labels: The folder to write.
        device: auto (every GPU, or else the CPU), cpu, cuda, or a list such as cuda:0,cuda:1.
        precision: Of the model's features. `auto` is bf16 where the device has instructions for it.
        workers: Threads per device that decode audio.
        part: Write only this share of the shards, and leave the labels unfinished.
    """
    devices, audio, units = choose_devices(device), Corpus(corpus), Codebook.load(Path(codebook))
    if units.features.input_spec.sees:
        audio.require_video()
    settings = {"corpus": audio.fingerprint, "codebook": units.header["fingerprint"], "precision": precision}
    writer = ShardWriter(Path(labels), LabelSet.kind, settings)
    if shards := writer.missing(len(audio.shards), part):
        job = _Job(audio, units, writer, shards, default_threads(devices) if workers is None else workers)
        job.run(devices, precision)
    if part is not None:
        return None
    if not writer.sealed:
        counts = sum(map(np.array, writer.notes(len(audio.shards))), np.zeros(len(units.centroids), dtype=int))
        rate = units.features.input_spec.frame_rate
        summary = {"utterances": len(audio), "frame_rate": rate, **unit_usage(counts), "counts": counts.tolist()}
        writer.seal(len(audio.shards), summary)
    return LabelSet(labels)


class _Job:
    """A thread per device takes shards until none is left. A shard's packs depend on nothing but the shard."""

    def __init__(
        self, corpus: Corpus, codebook: Codebook, writer: ShardWriter, shards: list[int], threads: int
    ) -> None:
        self.corpus, self.codebook, self.writer, self.threads = corpus, codebook, writer, threads
        self.progress = Progress("label", sum(len(corpus.utterances_of(shard)) for shard in shards), "utterances")
        self._shards = iter(shards)
        self._progress_lock, self._abandoned = threading.Lock(), threading.Event()

    def run(self, devices: list[torch.device], precision: Precision) -> None:
        with self.progress, ThreadPoolExecutor(len(devices)) as pool:
            others = [pool.submit(self._work, device, precision) for device in devices[1:]]
            self._work(devices[0], precision)
            for other in others:
                other.result()

    def _work(self, device: torch.device, precision: Precision) -> None:
        """Reading runs ahead of writing, also into the next shard, so the device does not stand still between two."""
        taken: deque[int] = deque()  # shards that are being read, and not yet written
        ids: deque[str] = deque()

        def runs() -> Iterator[range]:
            for shard in self._shards:
                if self._abandoned.is_set():
                    return
                taken.append(shard)
                yield self.corpus.utterances_of(shard)

        def clips() -> Iterator[Clip | None]:
            for utterance in read_ahead(self.corpus, runs(), self.codebook.features.input_spec.sees, self.threads):
                if utterance is None:
                    yield None  # the shard's last pack ends here
                else:
                    ids.append(utterance.metadata["id"])
                    yield Clip.of(utterance.audio, utterance.video)

        try:
            labelled = self.codebook.labeller(device, precision)(clips())
            sequences = (UnitSequence(ids.popleft(), units.numpy()) for units in labelled)
            for first in sequences:
                while not self.corpus.utterances_of(taken[0]):
                    self._write(taken.popleft(), iter(()))
                self._write(taken.popleft(), chain([first], sequences))
            for empty in taken:
                self._write(empty, iter(()))
        except BaseException:
            self._abandoned.set()
            raise

    def _write(self, shard: int, sequences: Iterator[UnitSequence]) -> None:
        """Takes as many sequences as the shard has utterances."""
        counts = [0] * len(self.codebook.centroids)

        def samples() -> Iterator[Sample]:
            totals = np.zeros(len(counts), dtype=int)
            for sequence in islice(sequences, len(self.corpus.utterances_of(shard))):
                totals += np.bincount(sequence.units, minlength=len(totals))
                with self._progress_lock:
                    self.progress.advance()
                yield sequence.to_sample()
            counts[:] = totals.tolist()

        self.writer.write(shard, samples(), notes=counts)
