"""What the cluster and label stages ask of features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.splicing import splice
from hubert_lightning.models.windows import Recordings, Rows, map_packs
from hubert_lightning.settings.classes import class_path

MAX_CONTEXT = 100
CPU_PACK_SECONDS = 80  # for features with little arithmetic, where making a pack costs as much as 5 s of them

Extractor = Callable[[Recordings], Iterator[Rows]]


class Features(ABC):
    """A vector for every frame. A subclass gives `frame_width` and `frames`.

    The arguments of `__init__` are its options. Joining a context and standardising are done here, for all kinds.
    """

    has_short_frames: ClassVar[bool] = False
    """Whether there is a raw frame every 10 ms. The even ones cover the same samples as a model's frames."""
    standardized = False
    context = 0
    """The 10 ms frames on each side that are joined to a frame."""
    init_args: dict[str, Any]
    """The options that a user's class was opened with."""

    @property
    @abstractmethod
    def frame_width(self) -> int: ...

    def frames(self, pack: Pack) -> Tensor:
        """(frames, frame_width) for a pack of whole utterances, on its device."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `frames`.")

    @property
    def input_spec(self) -> InputSpec:
        """The streams that it reads, and its frame rate: 50 or 25. By default audio, at 50 frames a second."""
        return InputSpec()

    @property
    def identity(self) -> dict[str, Any]:
        """What tells these features from all others. A codebook stores it."""
        return {"kind": class_path(type(self)), "init_args": self.init_args}

    @property
    def weights(self) -> dict[str, Tensor]:
        return {}

    def require_precision(self, precision: Precision) -> None:
        if precision == "bf16" and not self.weights:
            raise UserError("These features come from no model, and are always fp32. Leave out --precision.")

    def raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        def compute(pack: Pack) -> Tensor:
            with torch.no_grad():
                x = self.frames(pack)
            if x.shape != (len(pack.frames.index), self.frame_width):
                raise UserError(
                    f"{type(self).__name__}.frames gave {tuple(x.shape)} for {len(pack.frames.index)} frames. "
                    f"Return a row of frame_width ({self.frame_width}) values for each of pack.frames."
                )
            return x.float()

        return self.by_whole_utterances(compute, device)

    def by_whole_utterances(self, compute: Callable[[Pack], Tensor], device: torch.device) -> Extractor:
        input_spec = self.input_spec._replace(frame_rate=SHORT_RATE) if self.has_short_frames else self.input_spec
        seconds = None if switch.is_gpu(device) else CPU_PACK_SECONDS
        return lambda clips: map_packs(compute, clips, device, input_spec, seconds, whole=True)

    def finished(self, standardized: bool, context: int) -> Self:
        """A copy that joins each frame with its context, and then standardises each utterance."""
        features = copy(self)
        features.standardized, features.context = standardized, context
        features.reach  # noqa: B018  it refuses a context that does not fit the frames
        return features

    @property
    def reach(self) -> int:
        return context_reach(self.context, SHORT_RATE if self.has_short_frames else self.input_spec.frame_rate)

    @property
    def stride(self) -> int:
        """Raw frames to a unit."""
        return 2 if self.has_short_frames else 1

    @property
    def width(self) -> int:
        return self.frame_width * (2 * self.reach + 1)

    @property
    def settings(self) -> dict[str, Any]:
        """With `weights`, all that `restore_features` needs."""
        settings = self.identity | {"standardize": self.standardized}
        return settings | {"context": self.context} if self.context else settings

    def extractor(self, device: torch.device, precision: Precision) -> Extractor:
        """A function from clips to their (frames, width) float32 features on the device, a pack at a time."""
        raw = self.raw_extractor(device, precision)
        return lambda clips: map(self._finish, raw(clips))

    def _finish(self, raw: Rows) -> Rows:
        x, lengths = raw
        if self.reach or self.stride > 1:
            taken = Frames.of_lengths(lengths, self.stride).to(x.device)
            x, lengths = splice(x, neighbours(taken, lengths, self.reach)), taken.lengths
        if self.standardized:
            x = standardize(x, Frames.of_lengths(lengths).to(x.device))
        return Rows(x, lengths)


def neighbours(taken: Frames, lengths: list[int], reach: int) -> Tensor:
    """The rows around some of the frames of utterances with these lengths."""
    if not reach:
        return taken.index[:, None]
    return Frames.of_lengths(lengths).to(taken.index.device).neighbours(reach).index_select(0, taken.index)


def context_reach(context: int, rate: int) -> int:
    """How many frames at the given rate make up a context."""
    if not 0 <= context <= MAX_CONTEXT:
        raise UserError(f"context counts the 10 ms frames on each side, from 0 to {MAX_CONTEXT}, not {context}.")
    if context % (size := SHORT_RATE // rate):
        raise UserError(f"These features have a frame every {10 * size} ms, so context must be a multiple of {size}.")
    return context // size
