"""Cutting a long recording at pauses, since a decoder stops after about as much text as it was trained on."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from torch import Tensor
from torch.nn import functional

from hubert_lightning.frames import SAMPLE_RATE, count_frames
from hubert_lightning.loudness import is_silent
from hubert_lightning.models.clip import Clip, InputSpec

SHORTEST_SHARE, LONGEST_SHARE = 0.4, 0.8  # of the most that is taken whole: where a cut may fall
PAUSE_SECONDS = 0.4
LEAST_WHOLE_SECONDS = 1
STILL = 0.1  # grey levels from one picture to the next, on average. A camera's own noise is more.


def cut_at_pauses(blocks: Iterable[Clip], seconds: float, input_spec: InputSpec) -> Iterator[tuple[Clip, bool]]:
    """A recording of up to `seconds` whole, or else its parts. Each comes with whether it is the last."""
    rate, held = input_spec.frame_rate, None
    most, shortest, longest = (round(share * seconds * rate) for share in (1, SHORTEST_SHARE, LONGEST_SHARE))
    for block, is_last in _with_end(blocks):
        held = block if held is None else held.followed_by(block)
        # Until the end is known, enough is held back that no cut depends on the size of the blocks.
        while (frames := count_frames(len(held.audio), rate)) > (most if is_last else longest + shortest):
            last = min(longest, frames - shortest)
            activity = _activity(held.frames(0, last + shortest, rate), input_spec)
            place = shortest + int(activity[shortest : last + 1].argmin())
            yield held.frames(0, place, rate), False
            held = held.frames(place, None, rate)
    assert held is not None
    yield held, True


def is_lifeless(clip: Clip, input_spec: InputSpec) -> bool:
    """Whether all that the model gets is silence or steady noise, and a still picture."""
    if input_spec.hears and not clip.muted:
        seconds = clip.audio.float().tensor_split(max(1, len(clip.audio) // SAMPLE_RATE))
        if not all(is_silent(second.numpy()) for second in seconds):
            return False
    return not input_spec.sees or clip.video is None or bool((_motion(clip.video) < STILL).all())


def _motion(video: Tensor) -> Tensor:
    return video.float().diff(dim=0).abs().mean((1, 2))


def _with_end(blocks: Iterable[Clip]) -> Iterator[tuple[Clip, bool]]:
    return ((block, following is None) for block, following in pairwise(chain(blocks, [None])) if block)


def _activity(clip: Clip, input_spec: InputSpec) -> Tensor:
    """(frames,) how loud it is around each frame or, if the model does not hear it, how much the picture moves."""
    if clip.video is None or (input_spec.hears and not clip.muted):
        hop = SAMPLE_RATE // input_spec.frame_rate
        levels = clip.audio.float().unfold(0, hop, hop).std(1)
    else:
        levels = _motion(clip.video)
    reach = round(PAUSE_SECONDS * input_spec.frame_rate / 2)
    return functional.avg_pool1d(levels[None], 2 * reach + 1, 1, reach, count_include_pad=False)[0]
