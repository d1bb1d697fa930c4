"""A model's files, in a folder or on the Hugging Face Hub. One that cannot be fetched is never taken as absent."""

import re
from pathlib import Path
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.system.files import read_json

FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")


def is_valid_name(name: str) -> bool:
    """Whether it has the form of owner/model, by the Hub's rules."""
    part = r"\w([\w.-]{0,94}\w)?"
    return bool(re.fullmatch(f"{part}/{part}", name, re.ASCII)) and "--" not in name and ".." not in name


def means_the_hub(path: Path) -> bool:
    """A mistyped path must not be sent to the Hub as a name."""
    return is_valid_name(str(path)) and not path.parent.exists() and path.suffix not in FILE_SUFFIXES


class ModelFiles:
    def __init__(self, model: str) -> None:
        self.model = model
        self._revision: str | None = None

    def find(self, *names: str) -> Path | None:
        """One of several files that say the same, or None if the model is known to have none of them."""
        if Path(self.model).is_dir():
            return next((path for name in names if (path := Path(self.model, name)).is_file()), None)
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            # The cache also remembers which files do not exist, so a model that has been used costs no request.
            cached = {name: try_to_load_from_cache(self.model, name, revision=self._revision) for name in names}
            found = next((path for path in cached.values() if isinstance(path, str)), None)
            found = found or self._download([name for name in names if cached[name] is None])
        except errors.HFValidationError:
            raise UserError(f"{self.model} is not a file, a folder, or a Hugging Face name.") from None
        if found is None:
            return None
        self._revision = self._revision or Path(found).parent.name  # every file comes from config.json's commit
        return Path(found)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.find(name)
        try:
            contents = read_json(path) if path else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(contents, dict):
            raise UserError(f"{path} is damaged: it should hold a JSON object.")
        return contents

    def _download(self, names: list[str]) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        failures = []
        for name in names:
            try:
                return hf_hub_download(self.model, name, revision=self._revision)
            except errors.HFValidationError:
                raise
            except Exception as error:  # the hub, its HTTP client and its downloader each have their own kinds
                # The local kind is what the hub raises when it gets no answer.
                if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(
                    error, errors.EntryNotFoundError
                ):
                    failures.append(f"{name} of {self.model} could not be fetched from Hugging Face: {_cause(error)}")
        if failures:
            raise UserError(failures[0])
        return None


def _cause(error: BaseException) -> str:
    """What went wrong, and the remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on its page, and run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private. Check the name or the path, or run `hf auth login`."
    elsewhere = "or run `hf download NAME --local-dir FOLDER` on a machine that can, and give that folder."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set. Unset it, {elsewhere}"
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        remedy = "Check your proxy and `hf auth whoami`" if status in (401, 403) else "Try again later"
        return f"the server answered {status}. {remedy}, {elsewhere}"
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"{detail}. Check the network, the disk and any HF_ENDPOINT, {elsewhere}"
