"""What `hubert info` says about a corpus."""

from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.silence import silence_share
from hubert_lightning.frames import SAMPLE_RATE

LENGTH_EDGES_SECONDS = (0, 1, 2, 4, 8, 12, 16, 24, 40, 60)


def describe(corpus: Corpus) -> dict[str, Any]:
    """Plain values, from the header and the index. Only the share of silence needs audio, and reads a sample."""
    header, seconds = corpus.header, corpus.num_samples / SAMPLE_RATE
    language_seconds = np.bincount(corpus.index["language"], seconds, len(header["languages"]))
    counts, _ = np.histogram(seconds, [*LENGTH_EDGES_SECONDS, np.inf])
    ends = [*(f"-{edge}" for edge in LENGTH_EDGES_SECONDS[1:]), "+"]
    return {
        "utterances": len(corpus),
        "seconds": header["seconds"],
        "hours": header["seconds"] / 3600,
        "silence_share": silence_share(corpus),
        "non_speech_hours_left_out": header.get("non_speech_seconds", 0.0) / 3600,
        "video": corpus.has_video,
        "shards": len(corpus.shards),
        "speakers": header["speakers"],
        "transcribed": header["transcribed"],
        "unused_transcripts": header.get("unused_transcripts", 0),
        "rejects": header["rejects"],
        "rejected_hours": header["rejected_seconds"] / 3600 if "rejected_seconds" in header else None,
        "languages": {
            name or "unknown": float(total) / 3600
            for name, total in zip(header["languages"], language_seconds, strict=True)
            if total
        },
        "shortest_seconds": float(seconds.min()),
        "longest_seconds": float(seconds.max()),
        "length_histogram": {
            f"{start}{end} s": int(count) for start, end, count in zip(LENGTH_EDGES_SECONDS, ends, counts, strict=True)
        },
    }
