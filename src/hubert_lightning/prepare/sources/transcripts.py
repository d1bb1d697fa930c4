"""The transcripts that lie in one folder with their audio."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from hubert_lightning.prepare.sources import ldc
from hubert_lightning.prepare.sources.record import Record, is_audio, read_header, stem
from hubert_lightning.system.names import composed, plain_file_name
from hubert_lightning.system.text import read_keyed_lines, read_lines

OWN_SUFFIXES = (".normalized.txt", ".txt", ".lab")  # in order of preference
WSJ_LINE = re.compile(r"(.*)\((\S+)\)\s*")
TIMED_LINE = re.compile(r"(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+(\S.*)")
TIMIT_SPEAKER = re.compile(r"[fm][a-z]{3}\d", re.IGNORECASE)
TIMIT_RATE, HTK_RATE = 16_000, 10_000_000
LEAST_SAMPLES = 1000  # smaller whole numbers are more likely to have been spoken than to be times


class Transcripts:
    def __init__(self, root: Path, folder: str, names: list[str]) -> None:
        self._root, self._folder = root, folder
        self._names = {plain_file_name(name): name for name in names if not is_audio(name)}
        self.unread = set(self._names.values())
        """The files other than audio that have given nothing so far."""
        self._chapters: dict[str, str] = {}
        self._sentences: dict[str, str] = {}
        self._turns: dict[str, list[Record]] = defaultdict(list)
        self._all_names = names
        for name in self._names.values():
            if name.lower().endswith(".trans.txt"):
                lines = read_keyed_lines(self._take(name))
                self._chapters |= {composed(id_): text for id_, text in lines.items()}
            elif name.lower().endswith(".dot"):
                self._read_wsj(name)
            elif name.lower().endswith(ldc.TURN_SUFFIXES):
                self._read_turns(name, self._audio_by_name)

    def records(self, name: str) -> Iterator[Record]:
        """Of one audio file."""
        path, id_ = self._folder + name, stem(name)
        key = composed(id_)
        if not self._names:
            yield Record(path, id_)
        elif path in self._turns:
            yield from self._turns[path]
        elif key in self._chapters:  # LibriSpeech ids are speaker-chapter-utterance
            yield Record(path, id_, self._chapters[key] or None, id_.partition("-")[0] if id_.count("-") == 2 else None)
        elif key.lower() in self._sentences:  # WSJ ids start with the speaker
            yield Record(path, id_, self._sentences[key.lower()] or None, key[:3].lower())
        elif own := next((self._names[key + end] for end in OWN_SUFFIXES if key + end in self._names), None):
            yield from self._read_own(own, name)
        else:
            yield Record(path, id_)

    def _take(self, name: str) -> Path:
        self.unread.discard(name)
        return self._root / self._folder / name

    def _read_wsj(self, name: str) -> None:
        """Other programs' files end in .dot too."""
        if any(each.lower().endswith((".wv1", ".wv2", ".sph", ".wav", ".flac")) for each in self._all_names):
            with (self._root / self._folder / name).open(errors="replace") as file:
                if not WSJ_LINE.fullmatch(file.readline(10_000)):
                    return
            for _, line in read_lines(self._take(name)):
                if sentence := WSJ_LINE.fullmatch(line):
                    self._sentences[composed(sentence[2]).lower()] = sentence[1].strip()

    @cached_property
    def _audio_by_name(self) -> dict[str, list[str]]:
        return ldc.audio_by_name(self._folder + name for name in self._all_names)

    def _read_turns(self, name: str, files: dict[str, list[str]]) -> None:
        turns = ldc.read_turns(self._root / self._folder / name) if files else []
        for record in ldc.records_of_turns((turn for turn in turns if ldc.has_audio(turn, files)), self._root, files):
            self._turns[record.path].append(record)
            self._take(name)

    def _read_own(self, transcript: str, name: str) -> Iterator[Record]:
        path, speaker = self._folder + name, None
        lines = [line.strip() for _, line in read_lines(self._take(transcript)) if line.strip()]
        if any(map(ldc.CALL_TURN.match, lines[:30])):
            self._read_turns(transcript, ldc.audio_by_name([path]))
            yield from self._turns.get(path) or [Record(path, stem(name))]
            return
        timed = [match for line in lines if (match := TIMED_LINE.fullmatch(line))]
        if lines and len(timed) == len(lines) and self._are_times(timed, name):
            lines = [match[3] for match in timed]
            folder = (self._root / self._folder).absolute().name
            speaker = folder if TIMIT_SPEAKER.fullmatch(folder) else None
        yield Record(path, stem(name), " ".join(lines) or None, speaker)

    def _are_times(self, lines: list[re.Match[str]], name: str) -> bool:
        """TIMIT, HTK and Audacity start each line with two times, but a transcript may also start with two numbers."""
        times = [float(time) for line in lines for time in (line[1], line[2])]
        starts, ends = times[::2], times[1::2]
        if any(end < start for start, end in zip(starts, ends, strict=True)):
            return False
        if all(re.match(r"\d+\.\d+\t\d+\.\d+\t", line[0]) for line in lines):  # Audacity's, which may overlap
            return True
        if any(later < earlier for earlier, later in pairwise(starts)):
            return False
        if len(lines) > 1:
            return times[-1] > LEAST_SAMPLES or "." in lines[-1][2]
        if times[-1] > LEAST_SAMPLES and f"{composed(stem(name))}.phn" in self._names:
            return True
        header = read_header(self._root / self._folder / name)
        rates = [header.rate or TIMIT_RATE, TIMIT_RATE, HTK_RATE] if times[-1] > LEAST_SAMPLES else []
        if "." in lines[0][2]:
            rates.append(1)
        return any(0.5 * header.seconds <= times[-1] / rate <= header.seconds + 0.5 for rate in rates)
