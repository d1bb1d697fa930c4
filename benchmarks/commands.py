"""The commands that score, compare and publish, as whole processes, on one short file and on hours of audio.

python benchmarks/commands.py SPEECH [--only "[score, align]"]

SPEECH has train/ and valid/ in LibriSpeech's layout, with train.phones.ctm and valid.phones.ctm. The model is
`online-small` after a few updates. It is so small that whatever a command adds to encoding shows, and `transcribe` is
the floor.
"""

import json
import tempfile
from pathlib import Path

from jsonargparse import auto_cli
from timing import HUBERT, run

COMMANDS = {
    "transcribe": "transcribe {asr} {source}",
    "score": "score {asr} {source}",
    "align": "align {asr} {source} {out}.ctm",
    "abx": "abx {asr} {source} --phones {phones} --layer 8",
    "abx, any context": "abx {asr} {source} --phones {phones} --layer 8 --context any",
    "sweep": "sweep {asr} {corpus}",
    "probe": "probe {asr} --task asr --preset quick --train {corpus} --valid {valid} --out {out}"
    " --trainer.max_steps={steps}",
    "compare": "compare {asr} {online} --out {out}.html",
    "export": "export {asr} {out}",
    "export-codebook": "export-codebook {online} {out}.safetensors --layer 8",
}


def main(speech: Path, only: tuple[str, ...] = tuple(COMMANDS), folder: Path | None = None) -> None:
    """With a `folder`, the corpora and the models are kept there for the next time."""
    aligned = {line.split()[0] for line in (speech / "valid.phones.ctm").read_text().splitlines()}
    files = sorted(path for path in (speech / "valid").rglob("*.flac") if path.stem in aligned)
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        said = dict(
            line.split(" ", 1) for path in speech.glob("valid/**/*.txt") for line in path.read_text().splitlines()
        )
        folder.mkdir(exist_ok=True)
        for name, file in (("one", files[0]), ("other", files[1])):
            (folder / f"{name}.tsv").write_text(f"path\ttext\n{file.absolute()}\t{said[file.stem]}\n")
        sizes = {
            "one file": _set_up(folder / "short", folder / "one.tsv", folder / "other.tsv", 1),
            "hours": _set_up(folder / "long", speech / "train", speech / "valid", 200),
        }
        sizes["one file"]["phones"], sizes["hours"]["phones"] = speech / "valid.phones.ctm", speech / "train.phones.ctm"
        for number, name in enumerate(only):
            results = []
            for size, names in sizes.items():
                words = [word.format(out=Path(scratch, f"{size} {number}"), **names) for word in COMMANDS[name].split()]
                try:
                    _, seconds, peak = run(*HUBERT, *words)
                    results.append(f"{size} {seconds:.1f} s in {peak / 2**20:,.0f} MiB")
                except RuntimeError:  # a sweep needs two utterances
                    results.append(f"{size} refused")
            print(f"{name}: {'; '.join(results)}", flush=True)


def _set_up(folder: Path, source: Path, valid: Path, probe_steps: int) -> dict[str, object]:
    names = {name: folder / name for name in ("corpus", "valid", "online", "asr")}
    if not (names["asr"] / "report.html").exists():
        run(*HUBERT, "prepare", source, names["corpus"])
        run(*HUBERT, "prepare", valid, names["valid"])
        data = json.dumps(
            {"data": {"train": str(names["corpus"])}, "trainer": {"default_root_dir": str(names["online"])}}
        )
        run(*HUBERT, "fit", "--config=online-small", f"--config={data}", "--trainer.max_steps=5")
        sources = "--train", names["corpus"], "--valid", names["valid"], "--out", names["asr"]
        run(*HUBERT, "finetune", names["online"], *sources, "--preset=small-ctc", "--trainer.max_steps=5")
    return names | {"source": source, "steps": probe_steps}


if __name__ == "__main__":
    auto_cli(main)
