"""Speech with phone times from the eSpeak NG library."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import espeakng_loader
import numpy as np

SILENCE = "SIL"
STRESS_MARKS = "\N{MODIFIER LETTER VERTICAL LINE}\N{MODIFIER LETTER LOW VERTICAL LINE}"

# From eSpeak's speak_lib.h.
SYNCHRONOUS_OUTPUT = 2
PHONE_EVENTS, IPA_NAMES, DO_NOT_EXIT = 0x1, 0x2, 0x8000
END_OF_EVENTS, PHONE_EVENT = 0, 7
RATE, PITCH, PITCH_RANGE = 1, 3, 4
BY_CHARACTER = 1
UTF8, PAUSE_AT_END = 0x1, 0x1000


class Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("message", ctypes.c_uint),
        ("text_position", ctypes.c_int),
        ("length", ctypes.c_int),
        ("milliseconds", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user_data", ctypes.c_void_p),
        ("name", ctypes.c_char * 8),
    )


Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(Event))


@dataclass(frozen=True)
class Voice:
    name: str
    """A language and a variant, as in `en-us+f2`."""
    words_per_minute: int
    pitch: int
    pitch_range: int


class Espeak:
    """Make one, in a process of its own: the library's state is global, and it changes the working directory."""

    def __init__(self, seed: int) -> None:
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        os.chdir(Path(espeakng_loader.get_data_path()).parent)  # eSpeak cuts long paths short
        self.rate = self._library.espeak_Initialize(SYNCHRONOUS_OUTPUT, 0, b".", PHONE_EVENTS | IPA_NAMES | DO_NOT_EXIT)
        if self.rate <= 0:
            raise RuntimeError("eSpeak NG did not start")
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(seed))
        self._blocks: list[bytes] = []
        self._phones: list[tuple[float, str]] = []
        self._callback = Callback(self._receive)
        self._library.espeak_SetSynthCallback(self._callback)

    def speak(self, text: str, voice: Voice) -> tuple[np.ndarray, list[tuple[float, str]]]:
        """(samples,) float32 at `self.rate`, and the second at which each phone starts."""
        self._blocks, self._phones = [], [(0.0, SILENCE)]
        if self._library.espeak_SetVoiceByName(voice.name.encode()):
            raise RuntimeError(f"eSpeak NG has no voice {voice.name}")
        for parameter, value in (RATE, voice.words_per_minute), (PITCH, voice.pitch), (PITCH_RANGE, voice.pitch_range):
            self._library.espeak_SetParameter(parameter, value, 0)
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        if self._library.espeak_Synth(data, size, 0, BY_CHARACTER, 0, UTF8 | PAUSE_AT_END, None, None):
            raise RuntimeError(f"eSpeak NG could not speak {text!r}")
        return np.frombuffer(b"".join(self._blocks), np.int16) / np.float32(1 << 15), self._phones

    def _receive(self, samples: Any, count: int, events: Any) -> int:
        if samples:
            self._blocks.append(ctypes.string_at(samples, 2 * count))
        for event in events:
            if event.type == END_OF_EVENTS:
                break
            if event.type == PHONE_EVENT:
                name = event.name.decode().strip(STRESS_MARKS)  # a pause has no name
                self._phones.append((event.milliseconds / 1000, name or SILENCE))
        return 0
