"""Any SOURCE as a stream of utterances: files, a folder, a manifest, a toolkit's layout or a prepared corpus."""

import logging
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.frames import WINDOW
from hubert_lightning.inference.recordings import read_record
from hubert_lightning.media.audio import limit_peak
from hubert_lightning.media.video import media_streams
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.prepare.sources.folder import read_folder
from hubert_lightning.prepare.sources.record import Record, is_audio, stem
from hubert_lightning.system.disk_list import DiskList
from hubert_lightning.system.progress import Progress

log = logging.getLogger(__name__)

# FFmpeg would find sound in an archive, and pictures in a text file, so these are never taken for recordings.
LISTING_SUFFIXES = (".tsv", ".csv", ".txt", ".json", ".jsonl", ".ndjson", ".scp", ".parquet", ".arrow", ".tar", ".tgz")
MAX_MISSING_SHARE = 0.5  # beyond this the paths of a manifest are wrong, and naming each file would not help

Result = TypeVar("Result")
Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Utterance:
    """What a source says of one utterance. Its audio is decoded only when `clip` or `blocks` is called."""

    id: str
    """As `hubert prepare` would give it, and as phone times name it."""
    name: str
    """What results are printed under: the path of a file that was named itself, and otherwise the id."""
    blocks: Callable[[InputSpec, bool], Iterator[Clip]]
    """Given what a model reads, and whether both streams must be there. A bad file raises UserError."""
    text: str | None = None
    speaker: str | None = None
    language: str | None = None
    path: str | None = None
    """Of its file, unless it comes from a corpus."""

    def result(self, **values: Any) -> dict[str, Any]:
        """A command's line of results. Without --json, its first two values are printed."""
        names = {"id": self.id, "path": self.path}
        first = "path" if self.name == self.path else "id"
        return {first: self.name, **values, **names}

    def clip(self, input_spec: InputSpec) -> Clip:
        blocks = list(self.blocks(input_spec, False))
        audio = torch.from_numpy(limit_peak(np.concatenate([block.audio for block in blocks])))
        videos = [block.video for block in blocks if block.video is not None]
        return replace(blocks[0], audio=audio, video=torch.cat(videos) if videos else None)


class Utterances:
    """The utterances of one or more sources, in order. Iterating over them decodes nothing.

        utterances = Utterances(source)
        for utterance, features in utterances.named(encoder.features_of(utterances.clips(input_spec), layers)):
            ...
        utterances.require_all_good()

    Any file may be bad. That one is named, the others are done, and then the command fails. A model reads ahead of
    its results, on a GPU from another thread, so `clips` and `named` meet in a queue.
    """

    def __init__(
        self, sources: Sources, transcripts: bool = True, keep: Callable[[Utterance], bool] | None = None
    ) -> None:
        """Without `transcripts`, none is looked for. With `keep`, only the utterances that it accepts are given."""
        names = (
            [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(each) for each in sources]
        )
        self.title = names[0] if len(names) == 1 else f"{names[0]} and the {len(names) - 1} other sources"
        self._keep, self._transcripts = keep, transcripts
        self._faults: dict[int, str] = {}  # by place among the utterances
        self._begun: deque[tuple[int, Utterance]] = deque()  # given to the model, and not yet answered
        self._stems = Counter(map(stem, set(names)))
        self._texts_beside: dict[Path, dict[str, list[Record]]] = {}
        self._named_files: dict[Path, list[str]] = defaultdict(list)
        for file in map(Path, dict.fromkeys(names)):
            self._named_files[file.parent].append(file.name)
        self._sources: list[Corpus | Catalog | Utterance] = []
        faults = []
        for name in names:
            try:
                self._sources.append(self._open(name))
            except UserError as error:
                faults.append(error)
                self._sources.append(Utterance(name, name, partial(_fail, error)))
        if faults and len(faults) == len(names):  # before any model is loaded
            raise faults[0]
        self._count = sum(1 for _ in self)
        self.passed_over = sum(1 if isinstance(each, Utterance) else len(each) for each in self._sources) - self._count
        """How many `keep` turned down."""
        self.are_transcribed = False

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Utterance]:
        for utterance in chain.from_iterable(map(_utterances_of, self._sources)):
            if self._keep is None or self._keep(utterance) or _is_unopened(utterance):
                yield utterance

    def clips(self, input_spec: InputSpec) -> Iterator[Clip]:
        """Each good utterance, whole."""
        self._require_stored_video(input_spec, needs_both=False)
        for number, utterance in enumerate(self):
            try:
                clip = utterance.clip(input_spec)
            except UserError as error:
                self._leave_out(number, error)
                continue
            self._begun.append((number, utterance))
            yield clip

    def streams(self, input_spec: InputSpec, needs_both: bool = False) -> Iterator[Iterator[Clip]]:
        """Each utterance in successive blocks. One that fails midway ends there, and `named` drops its result."""
        self._require_stored_video(input_spec, needs_both)
        for number, utterance in enumerate(self):
            blocks, opening = self._blocks(number, utterance, input_spec, needs_both), []
            for block in blocks:
                opening.append(block)
                if sum(len(each.audio) for each in opening) >= WINDOW:  # the least that a model can be given
                    self._begun.append((number, utterance))
                    yield chain(opening, blocks)
                    break

    def named(self, results: Iterable[Result], title: str | None = None) -> Iterator[tuple[Utterance, Result]]:
        """Given a result for each of `clips` or `streams`, the good utterances with theirs. `title` shows progress."""
        with Progress(title, len(self), "utterances") if title else nullcontext() as progress:
            for result in results:
                number, utterance = self._begun.popleft()
                if progress:
                    progress.advance(number + 1 - progress.done)
                if number not in self._faults:
                    yield utterance, result

    @property
    def awaited(self) -> Utterance:
        """The one whose result `named` is waiting for."""
        return self._begun[0][1]

    def reject_awaited(self, error: UserError) -> None:
        self._leave_out(self._begun[0][0], error)

    def require_distinct(self, key: Callable[[Utterance], str]) -> None:
        """For results that are stored by name."""
        name, count = Counter(map(key, self)).most_common(1)[0]
        if count > 1:
            raise UserError(f"{self.title}: {count} utterances would be named {name}. Give each an id of its own.")

    def require_all_good(self) -> None:
        if not self._faults:
            return
        first = next(iter(self._faults.values()))
        if len(self) == 1:
            raise UserError(first)
        raise UserError(f"{len(self._faults)} of {len(self)} files could not be used. {first}")

    def _require_stored_video(self, input_spec: InputSpec, needs_both: bool) -> None:
        """Once for a whole corpus, rather than for each of its utterances."""
        for source in self._sources:
            if isinstance(source, Corpus) and (needs_both or not input_spec.hears):
                source.require_video()

    def _blocks(self, number: int, utterance: Utterance, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
        try:
            yield from utterance.blocks(input_spec, needs_both)
        except UserError as error:
            self._leave_out(number, error)

    def _leave_out(self, number: int, error: UserError) -> None:
        if number not in self._faults and len(self) > 1:
            log.error("Left out: %s", error)
        self._faults.setdefault(number, str(error))

    def _open(self, name: str) -> Corpus | Catalog | Utterance:
        is_folder, is_file = os.path.isdir(name), os.path.isfile(name)  # noqa: PTH112, PTH113 - these never raise
        if is_url(name) or (is_folder and Corpus.exists(name)):
            return Corpus(name)
        if is_folder or (not _is_recording(name) if is_file else "*" in name):
            catalog = Catalog(Path(name), DiskList(), 0.0, None, self._transcripts)
            catalog.require_files(MAX_MISSING_SHARE)
            return catalog
        if not is_file:
            raise UserError(f"{name} is not a file or a folder. Give audio files, a folder, a manifest or a corpus.")
        id_ = stem(name) if self._stems[stem(name)] == 1 else name
        record, *others = self._records_of(Path(name))
        if others or record.start is not None:  # its transcript has turns
            return Catalog(Path(name), DiskList(), 0.0, None, True)
        record = record._replace(path=name, id=id_)
        return Utterance(id_, name, partial(read_record, record, Path()), record.text, record.speaker, path=name)

    def _records_of(self, file: Path) -> list[Record]:
        """A file that is named itself has the transcript that it would have in its folder."""
        if self._transcripts and file.parent not in self._texts_beside:
            named = [
                name for name in self._named_files[file.parent] if is_audio(name) and (file.parent / name).is_file()
            ]
            records = self._texts_beside[file.parent] = {}
            for record in read_folder(file.parent, only=named):
                records.setdefault(record.path, []).append(record)
        return self._texts_beside.get(file.parent, {}).get(file.name) or [Record(file.name, file.stem)]


def transcribed_utterances(sources: Sources) -> Utterances:
    """Those that have a transcript. The others are counted in the log."""
    utterances = Utterances(sources, keep=lambda utterance: bool(utterance.text))
    if not any(utterance.text for utterance in utterances):
        raise UserError(
            f"{utterances.title} has no transcripts. Give a manifest with a `text` column, or put each in a .txt file "
            "beside its audio. A prepared corpus has none for recordings of over 10 minutes, so give their source."
        )
    utterances.are_transcribed = True
    if utterances.passed_over:
        log.warning(
            "%d utterances of %s have no transcript, and are left out.", utterances.passed_over, utterances.title
        )
    return utterances


def is_listing(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(LISTING_SUFFIXES)


def _is_recording(file: str) -> bool:
    """By its name or, if that does not tell, by whether it can be decoded."""
    if is_audio(file) or is_listing(file):
        return is_audio(file)
    try:
        return any(media_streams(Path(file)))
    except UserError:
        return False


def _utterances_of(source: Corpus | Catalog | Utterance) -> Iterator[Utterance]:
    if isinstance(source, Corpus):
        for number, entry in enumerate(source.metadata()):
            blocks, id_ = partial(_read_stored, source, number), entry["id"]
            yield Utterance(id_, id_, blocks, entry.get("text"), entry.get("speaker"), entry.get("language"))
    elif isinstance(source, Catalog):
        for record in map(source.__getitem__, range(len(source))):
            blocks, path = partial(read_record, record, source.root), str(source.root / record.path)
            yield Utterance(record.id, record.id, blocks, record.text, record.speaker, record.language, path)
    else:
        yield source


def _read_stored(corpus: Corpus, number: int, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
    video = input_spec.sees and (corpus.has_video or needs_both or not input_spec.hears)
    for stored in corpus.read(np.array([number]), video):
        yield Clip.of(stored.audio, stored.video)


def _fail(error: UserError, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
    """A source that cannot be opened stands among the others as one bad file."""
    raise error


def _is_unopened(utterance: Utterance) -> bool:
    return isinstance(utterance.blocks, partial) and utterance.blocks.func is _fail
