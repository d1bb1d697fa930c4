"""Each command on one short file, as a whole process, beside its peer or its floor.

python benchmarks/startup.py FILE
"""

import sys
import tempfile
from pathlib import Path

from jsonargparse import auto_cli
from recognition import MODEL, PEER
from timing import HUBERT, run

UNITS_PEER = """
import sys, safetensors, soundfile, torch, transformers
name, codebook, file = sys.argv[1:]
centroids = safetensors.safe_open(codebook, "pt").get_tensor("centroids")
extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
model = transformers.AutoModel.from_pretrained(name, num_hidden_layers=6)
audio = extractor(soundfile.read(file, dtype="float32")[0], sampling_rate=16000, return_tensors="pt").input_values
with torch.inference_mode():
    print(torch.cdist(model(audio).last_hidden_state[0], centroids).argmin(1).tolist())
"""


def main(file: Path, repeats: int = 2) -> None:
    """The shortest of the repeats, each in a new folder."""
    python, best = [sys.executable, "-c"], {}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            corpus, codebook, labels = folder / "corpus", folder / "codebook", folder / "labels"
            (folder / "files.tsv").write_text(f"path\n{file.absolute()}\n")
            commands = {
                "floor: python": [*python, "pass"],
                "floor: import torch": [*python, "import torch"],
                "floor: import lightning": [*python, "import lightning"],
                "--help": [*HUBERT, "--help"],
                "prepare": [*HUBERT, "prepare", folder / "files.tsv", corpus],
                "info": [*HUBERT, "info", corpus],
                "cluster": [*HUBERT, "cluster", corpus, codebook, "--features", MODEL, "--layer=6", "--clusters=10"],
                "label": [*HUBERT, "label", corpus, codebook, labels],
                "fit, one update of small": [
                    *(*HUBERT, "fit", "--config=small", "--data.train", corpus, "--data.train_labels", labels),
                    *("--trainer.max_steps=1", "--trainer.default_root_dir", folder / "fit"),
                ],
                "transcribe": [*HUBERT, "transcribe", MODEL, file],
                "peer: transcribe": [*python, PEER, MODEL, "float32", file],
                "units": [*HUBERT, "units", codebook, file],
                "peer: units": [*python, UNITS_PEER, MODEL, codebook, file],
            }
            for key, command in commands.items():
                best[key] = min(run(*command)[1], best.get(key, float("inf")))
    print("\n".join(f"{key}: {seconds:.2f} s" for key, seconds in best.items()))


if __name__ == "__main__":
    auto_cli(main)
