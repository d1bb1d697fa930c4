"""Reading other tools' pickles as plain data. Nothing that a file names is ever imported or called."""

import io
import math
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hubert_lightning.errors import UserError

# Objects of these packages hold settings and statistics. Each is read as an `Inert`.
DATA_PACKAGES = ("fairseq", "omegaconf", "argparse", "typing", "pathlib", "numpy", "sklearn", "joblib")
TYPE_NAMES = tuple(f"builtins.{name}" for name in ("dict", "list", "int", "float", "str", "bool", "object"))
LEGACY_PICKLES = 4  # before torch 1.6: a magic number, a version, the platform, and then the contents


class Inert:
    """Stands in for any class or function, and only records what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def plain(value: Any) -> Any:
    """Objects as dictionaries of their attributes, and omegaconf's nodes as what they hold."""
    if isinstance(value, Inert):
        if not isinstance(value.state, dict):
            return plain(value.arguments[0]) if value.arguments else None  # as an enum is stored
        return plain(value.state.get("_content", value.state.get("_val", value.state)))
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def read_torch_file(path: Path) -> Any:
    """torch's weights-only reader, with stand-ins. Where the format allows, only the tensors that are used get read."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    try:
        foreign = [name for name in _named_in(path, is_archive) if name.partition(".")[0] in DATA_PACKAGES]
        stand_ins: list[Any] = [(Inert, name) for name in (*foreign, *TYPE_NAMES)]
        with torch.serialization.safe_globals([*stand_ins, (_empty_dict, "collections.defaultdict")]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except pickle.UnpicklingError:
        raise _could_run_code(path) from None
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{path} is not a checkpoint, or is damaged. A k-means file needs `hubert import` with --features."
        ) from None


def read_cluster_centers(path: Path) -> np.ndarray:
    """(clusters, width) from a scikit-learn k-means model that joblib wrote."""
    stream = io.BytesIO(path.read_bytes())

    class Array(Inert):
        """joblib puts an array's bytes in the stream, straight after its description."""

        def __setstate__(self, state: Any) -> None:
            if state.get("numpy_array_alignment_bytes"):
                stream.read(stream.read(1)[0])
            dtype = np.dtype(state["dtype"].state[1] + state["dtype"].arguments[0])  # byte order, then kind and size
            values = np.frombuffer(stream.read(math.prod(state["shape"]) * dtype.itemsize), dtype)
            self.state = values.reshape(state["shape"], order=state["order"])

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            if module.partition(".")[0] not in DATA_PACKAGES:
                raise _could_run_code(path)
            return Array if name == "NumpyArrayWrapper" else Inert

    try:
        return Reader(stream).load().state["cluster_centers_"].state.astype(np.float32, order="C")
    except (pickle.UnpicklingError, ValueError, LookupError, TypeError, AttributeError, EOFError):
        raise UserError(
            f"{path} is not a fitted scikit-learn k-means model. Save it with joblib.dump, without compression."
        ) from None


def _named_in(path: Path, is_archive: bool) -> set[str]:
    """The classes and functions that a torch file refers to."""
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            member = [name for name in archive.namelist() if name.endswith("/data.pkl")].pop()
            steps = list(pickletools.genops(archive.read(member)))
    else:
        with path.open("rb") as file:
            steps = [step for _ in range(LEGACY_PICKLES) for step in pickletools.genops(file)]
    return {str(argument).replace(" ", ".") for code, argument, _ in steps if code.name == "GLOBAL"}


def _empty_dict(*_: Any) -> dict[Any, Any]:
    return {}


def _could_run_code(path: Path) -> UserError:
    return UserError(
        f"{path} holds pickled objects that could run code, so it was not loaded. Save it again with only its data."
    )
