"""Which code a run's jobs were submitted with. A job that starts days later runs whatever is installed by then."""

import logging

from hubert_lightning.errors import UserError
from hubert_lightning.runs.stages import Run
from hubert_lightning.system.files import read_json, write_json
from hubert_lightning.training.attempts import PACKAGE, installed_code

log = logging.getLogger(__name__)

CODE_FILE = "stages/code.json"


def record_code(run: Run) -> None:
    write_json(run.folder / CODE_FILE, installed_code())


def require_recorded_code(run: Run) -> None:
    """Another release is refused. Edits to a checkout are named, since its owner makes them while jobs wait."""
    if not (run.folder / CODE_FILE).exists():
        return
    then, now = read_json(run.folder / CODE_FILE), installed_code()
    if then["version"] != now["version"]:
        raise UserError(
            f"This job was submitted with hubert-lightning {then['version']}, and now finds {now['version']} in "
            f"{PACKAGE}. Submit the same command again, from the version that the nodes are to run."
        )
    if changed := sorted({name for name, _ in then["files"].items() ^ now["files"].items()}):
        log.warning("Since this job was submitted, these files have changed in %s: %s", PACKAGE, ", ".join(changed))
