"""Common Voice (Ardila and others, 2020). Its download needs an account, so this starts from the unpacked folder."""

from collections.abc import Iterator
from pathlib import Path

from steps import prepare_set, run

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.manifests import read_table
from hubert_lightning.prepare.sources.record import Record


def common_voice(
    release: Path, root: Path, sets: str = "train,dev,test", workers: int | None = None, manifest_only: bool = False
) -> None:
    """Prepare a corpus for each set, from one language or from all that a release holds. Run it again to continue.

    Args:
        release: A language's folder, which holds clips/ and train.tsv, or a folder of such folders.
        root: The folder for manifests and corpora.
        sets: The names of the release's .tsv files, with commas between them.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    release = release.resolve()
    languages = [folder for folder in [release, *sorted(release.glob("*"))] if (folder / "clips").is_dir()]
    if not languages:
        raise UserError(f"{release} has no clips/ folder. Download Common Voice, unpack it, and give that folder.")
    for name in sets.split(","):
        prepare_set(root, name, clips(languages, name), workers, manifest_only)


def clips(languages: list[Path], name: str) -> Iterator[Record]:
    for folder in languages:
        for record in read_table(folder / f"{name}.tsv"):
            # The first releases give no extension and no language.
            file = record.path if "." in record.path else f"{record.path}.mp3"
            yield record._replace(path=str(folder / "clips" / file), language=record.language or folder.name)


if __name__ == "__main__":
    run(common_voice)
