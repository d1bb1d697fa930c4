"""Reading and running a model card."""

import contextlib
import re
import shlex

import numpy as np
import soundfile
from corpus_helpers import chirp
from support import hubert
from video_helpers import write_numbered


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def run_card(folder, home=None):
    """Runs all of its code in `home`, by default the folder itself. Returns what the Python has defined."""
    card, defined = (folder / "README.md").read_text(), {}
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", card, re.MULTILINE | re.DOTALL)
    assert blocks
    with contextlib.chdir(home or folder):
        soundfile.write("speech.wav", chirp(1), 16_000)
        np.save("mouths.npy", np.zeros((5, 96, 96), np.uint8))
        if "video.mp4" in card:
            write_numbered(folder / "video.mp4")
        for language, code in blocks:
            if language == "python":
                exec(code, defined)
            else:
                for line in code.splitlines():
                    assert hubert(*shlex.split(line)[1:]).out, line
    return defined
