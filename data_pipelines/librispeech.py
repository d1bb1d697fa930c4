"""LibriSpeech (Panayotov, Chen, Povey and Khudanpur, 2015; CC BY 4.0)."""

from pathlib import Path

from steps import choose, fetch_archive, prepare_set, run, transcribed_folders

MD5 = {
    "train-clean-100": "2a93770f6d5c6c964bc36631d331a522",
    "train-clean-360": "c0e676e450a7ff2f54aeade5171606fa",
    "train-other-500": "d1a0fd59409feb2c614ce4d30c387708",
    "dev-clean": "42e2234ba48799c1f50f24a7926300a1",
    "dev-other": "c8d0bcc9cca99d4f8b62fcc847357931",
    "test-clean": "32fa31d27d2e1cad72775fee3f4849a9",
    "test-other": "fb5a50374b501bb3bac4815ee91d3135",
}
SETS = {"train-960": [name for name in MD5 if name.startswith("train")]} | {name: [name] for name in MD5}


def librispeech(
    root: Path,
    sets: str = "train-960,dev-clean,dev-other,test-clean,test-other",
    mirror: str = "https://www.openslr.org/resources/12",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Download LibriSpeech and prepare a corpus for each set. Run it again to continue.

    Args:
        root: The folder for downloads, audio, manifests and corpora.
        sets: Names with commas between them: train-960, or any of the published splits.
        mirror: Where the archives are.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    for name in choose("LibriSpeech", "set", sets, SETS):
        for split in SETS[name]:
            fetch_archive(f"{mirror}/{split}.tar.gz", MD5[split], root)
        records = transcribed_folders(root, [f"LibriSpeech/{split}" for split in SETS[name]])
        prepare_set(root, name, records, workers, manifest_only)


if __name__ == "__main__":
    run(librispeech)
