"""A model's files, in a folder or on the Hugging Face Hub. One that cannot be fetched is never taken as absent."""

from pathlib import Path

from hubert_lightning.errors import UserError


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
