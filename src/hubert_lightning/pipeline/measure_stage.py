"""What a run adds around `score`, `align`, `sweep` and `abx`: a file of the result, and a row for the table."""

from pathlib import Path
from typing import Any

from hubert_lightning.pipeline.evaluations import function_of
from hubert_lightning.runs.stages import RESULT_FILE
from hubert_lightning.system.files import fingerprint, write_json

ABX_COLUMNS = {"within_speaker": "abx_within", "across_speaker": "abx_across", "any_speaker": "abx_any"}
# A sweep scores the frames that it fitted on, so its PNMI is kept apart from that of a set of units.
SWEEP_COLUMNS = {"pnmi": "layer_pnmi", "symbol_nmi": "symbol_nmi", "effective_rank": "effective_rank"}


def measure(command: str, folder: str, subject: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the row."""
    result = function_of(command)(**arguments)
    row = {"units": folder, "features": subject} | _figures(command, result)
    write_json(Path(folder, RESULT_FILE), {"row": row, "result": result, "fingerprint": fingerprint(result)})
    return row


def _figures(command: str, result: Any) -> dict[str, Any]:
    if command == "score":
        return {name: result[name] for name in ("wer", "cer")}
    if command == "align":
        return {"aligned": result["utterances"], "doubtful": result["doubtful"]}
    if command == "sweep":  # by effective rank no layer is best, and the last one stands for the model
        row, columns = next((each for each in result if each.get("best")), result[-1]), SWEEP_COLUMNS
    else:
        hardest = next(name for name in reversed(ABX_COLUMNS) if result[0].get(name) is not None)
        row, columns = min(result, key=lambda each: each[hardest]), ABX_COLUMNS
    return {"layer": row["layer"]} | {column: row[name] for name, column in columns.items() if name in row}
