"""`hubert demo`."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.inference.transcribe import transcribe
from hubert_lightning.pipeline.run import run
from hubert_lightning.prepare.synthetic.speech import synthesize
from hubert_lightning.system.text import read_keyed_lines

log = logging.getLogger(__name__)

MINUTES = 40
EXAMPLES = 3


def demo(out: Path = Path("runs/demo"), redo: list[str] | None = None, overrides: dict[str, Any] | None = None) -> Any:
    """Synthesise a corpus, pre-train for two rounds, fine-tune and transcribe. It needs no data and no network.

    Args:
        out: The folder for the speech and the run.
        redo: Set these stages or rounds aside, with all that depends on them, and make them again.
        overrides: Nested settings.
    """
    log.info("This demo uses synthetic speech from eSpeak NG. Its scores say nothing about real speech.")
    speech = Path(out) / ".synthetic-speech"
    synthesize(speech, MINUTES)
    train, valid, phones = str(speech / "train"), str(speech / "valid"), speech / "valid.phones.ctm"
    rows = run("demo", [train], valid, out, phones, overrides=overrides, redo=redo)
    transcripts = min((speech / "valid").rglob("*.trans.txt"))
    said = dict(list(read_keyed_lines(transcripts).items())[:EXAMPLES])
    for text, heard in zip(
        said.values(), transcribe(str(out), [str(transcripts.parent / f"{name}.flac") for name in said]), strict=True
    ):
        log.info("said:  %s\nheard: %s", text, heard["text"])
    log.info("Results on synthetic speech:")
    return rows
