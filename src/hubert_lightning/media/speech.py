"""Finding the speech in a recording, with Silero's voice-activity model."""

import importlib.util
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE

MODEL_FILE = "data/silero_vad_16k_sequence.onnx"  # takes many frames in one call
FRAME, CONTEXT, STATE_SHAPE = 512, 64, (1, 1, 128)
BLOCK = 256 * FRAME
SAMPLE_BYTES = 4
TARGET_PEAK, MAX_GAIN = 0.5, 30.0

# Speech is a run of frames above the lower probability in which enough frames pass the upper one.
LOWER, UPPER, SURE_FRAMES = 0.2, 0.5, 3
MARGIN = round(0.1 * SAMPLE_RATE)  # kept on both sides
SHORTEST_DROPPED = round(0.8 * SAMPLE_RATE)  # pauses within a sentence stay
STEP = SAMPLE_RATE // 100  # stretches start on the grid of phone times


@cache
def load_detector() -> Any:
    """The model's file is taken from Silero's package without importing that, which would load torch."""
    package = importlib.util.find_spec("silero_vad")
    path = Path(package.origin).parent / MODEL_FILE if package and package.origin else None
    if not (path and path.exists() and importlib.util.find_spec("onnxruntime")):
        raise UserError("Keeping only speech needs Silero's model. Run: pip install 'hubert-lightning[speech]'")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # each worker has one core
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def speech_stretches(blocks: Iterable[np.ndarray]) -> Iterator[tuple[int, Iterator[np.ndarray], bool]]:
    """For each stretch of speech in 16 kHz audio: its first sample, its blocks, and whether it runs to the end.

    The audio waits on disk while it is judged, so a recording is decoded once and may be of any length.
    """
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(block.astype(np.float32, copy=False).tobytes())
        length = file.tell() // SAMPLE_BYTES
        for first, after in speech_spans(speech_probabilities(_read(file, 0, length)), length):
            yield first, _read(file, first, after), after == length


def _read(file: IO[bytes], first: int, after: int) -> Iterator[np.ndarray]:
    for start in range(first, after, BLOCK):
        file.seek(start * SAMPLE_BYTES)
        yield np.frombuffer(file.read(min(BLOCK, after - start) * SAMPLE_BYTES), np.float32)


def speech_probabilities(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """(frames,) one for every 32 ms. All blocks but the last must be whole frames."""
    detector, found = load_detector(), []
    hidden = cell = np.zeros(STATE_SHAPE, np.float32)
    context = np.zeros(CONTEXT, np.float32)
    for block in blocks:
        audio = np.concatenate([context, block, np.zeros(-len(block) % FRAME, np.float32)])
        context = audio[-CONTEXT:]
        # The model misses speech that was recorded far too quietly.
        gain = np.clip(TARGET_PEAK / max(float(np.abs(block).max()), 1e-9), 1, MAX_GAIN)
        frames = np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + FRAME)[::FRAME] * np.float32(gain)
        inputs = {"input": frames, "h": hidden, "c": cell}
        probabilities, hidden, cell = detector.run(["speech_probs", "hn", "cn"], inputs)
        found.append(probabilities.ravel())
    return np.concatenate(found)


def speech_spans(probabilities: np.ndarray, length: int) -> list[tuple[int, int]]:
    """The first sample of each stretch to keep, and the one after its last, in audio of `length` samples."""
    spans: list[tuple[int, int]] = []
    edges = np.flatnonzero(np.diff(probabilities > LOWER, prepend=False, append=False))
    for begin, end in edges.reshape(-1, 2).tolist():
        if np.count_nonzero(probabilities[begin:end] > UPPER) < SURE_FRAMES:
            continue
        first, after = (begin * FRAME - MARGIN) // STEP * STEP, (end * FRAME + MARGIN) // STEP * STEP
        if first - (spans[-1][1] if spans else 0) < SHORTEST_DROPPED:
            first = spans.pop()[0] if spans else 0
        spans.append((first, length if length - after < SHORTEST_DROPPED else after))
    return spans
