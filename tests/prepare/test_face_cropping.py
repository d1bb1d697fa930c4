"""Finding, following and steadying the mouth."""

import hashlib
import sys
import zipfile
from itertools import islice

import av
import numpy as np
import pytest
import skimage.data
from corpus_helpers import reasons
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image
from video_helpers import distance, mouths_of, numbered, videos, write_video

from hubert_lightning.errors import UserError
from hubert_lightning.media import face_models
from hubert_lightning.media.faces import LONGEST_GAP_FRAMES, Placed, bridge_gaps, crop_faces, mouth_square, smooth
from hubert_lightning.media.landmarks import Square, Tracker, cut
from hubert_lightning.prepare.prepare import prepare


def face(real_data, name="bbaf2n", count=1):
    with av.open(str(real_data / f"grid/faces/{name}.mpg")) as container:
        return [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), count)]


@pytest.fixture(scope="module")
def portraits():
    """The photographs that come with scikit-image and matplotlib, framed as GRID's speakers are."""
    with get_sample_data("grace_hopper.jpg") as file:
        second = Image.open(file).crop((-80, 0, 595, 540))
    first = Image.fromarray(skimage.data.astronaut()).crop((75, 0, 375, 240))
    return [np.asarray(each.resize((360, 288))) for each in (first, second)]


def crops_of(pictures):
    crops, seen = zip(*crop_faces(pictures), strict=True)
    return np.stack(crops), list(seen)


def test_every_grid_speakers_mouth_is_in_the_middle(real_data):
    """Judged without landmarks: lips are redder than the skin around them."""
    paths = sorted((real_data / "grid/faces").glob("*.mpg"))
    assert len(paths) == 11
    for path in paths:
        picture = face(real_data, path.stem)[0]
        redness = picture[..., 0] / (picture[..., 1] + 10.0)
        tint = (100 * redness).clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)
        patch = cut(tint, mouth_square(Tracker().find(picture)), 96, "L")[28:76, 16:80]
        rows, columns = np.nonzero(patch > np.quantile(patch, 0.9))
        assert abs(np.median(rows) + 28 - 48) < 8 and abs(np.median(columns) + 16 - 48) < 8, path.stem


@pytest.mark.parametrize(
    ("degrees", "scale", "canvas"), [(20, 1, (400, 400)), (0, 3, (1080, 900)), (0, 0.7, (960, 540))]
)
def test_tilt_size_and_place_are_undone(portraits, degrees, scale, canvas):
    picture = portraits[0]
    moved = Image.new("RGB", canvas)
    size = round(360 * scale), round(288 * scale)
    moved.paste(Image.fromarray(picture).resize(size).rotate(degrees, Image.Resampling.BICUBIC), (0, 30))
    assert distance(crops_of([np.asarray(moved)] * 2)[0], crops_of([picture] * 2)[0]) < 6


def test_one_face_is_followed_through_a_gap_in_company(portraits):
    first, second = portraits
    smaller = np.asarray(Image.fromarray(second).resize((288, 230)).crop((0, 0, 360, 288)))
    both, hidden = np.hstack([smaller, first]), np.hstack([second, np.zeros_like(first)])
    crops, seen = crops_of([both] * 3 + [hidden] * 3 + [np.hstack([second, first])] * 3)
    assert seen == [True] * 3 + [False] * 3 + [True] * 3
    assert distance(crops[seen], crops_of([first])[0]) < 6


def test_a_faster_copy_stays_in_step_and_a_faceless_clip_is_listed(real_data, tmp_path):
    pictures = face(real_data, count=45)[20:]
    write_video(tmp_path / "25.mp4", pictures)
    write_video(tmp_path / "30.mp4", [pictures[int((number + 0.5) * 25 / 30)] for number in range(30)], 30)
    write_video(tmp_path / "slides.mp4", [np.tile(numbered(5), (2, 3))] * 4)
    kept = videos(prepare(tmp_path, tmp_path / "corpus", 1, max_reject_share=1, video=True))
    errors = [distance(np.roll(kept["30"], lag, 0)[3:-3], kept["25"][3:-3]) for lag in range(-3, 4)]
    assert np.argmin(errors) == 3
    assert distance(mouths_of(tmp_path / "25.mp4"), kept["25"]) < 1.5
    assert reasons(tmp_path / "corpus") == {"slides": "no face (4 of 4 frames show none)"}


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40)), max_size=6))
def test_short_gaps_are_bridged_and_few_pictures_wait(runs):
    seen = [has_face for has_face, length in runs for _ in range(length)]
    found = ((number, Square(number, 96) if has_face else None) for number, has_face in enumerate(seen))
    taken = []
    placed = []
    for each in smooth(bridge_gaps(taken.append(item) or item for item in found)):
        assert len(taken) - each.picture <= LONGEST_GAP_FRAMES + 7
        placed.append(each)
    assert [(each.picture, each.has_face) for each in placed] == list(enumerate(seen))
    known = np.flatnonzero(seen)
    for number, square, has_face in placed:
        before, after = known[known < number].max(initial=-1), known[known > number].min(initial=len(seen))
        if has_face or (len(known) and after - before - 1 <= LONGEST_GAP_FRAMES):
            assert square == pytest.approx((np.clip(number, known[0], known[-1]), 96))
        else:
            assert square is None


def test_jitter_in_size_is_smoothed_without_delay():
    shaky = [Placed(None, Square(0, 100 + number + 5 * (-1) ** number), True) for number in range(40)]
    sides = [each.square.side for each in smooth(shaky)]
    assert sides[6:-6] == pytest.approx(np.arange(106, 134), abs=0.4)


@given(st.complex_numbers(max_magnitude=500), st.complex_numbers(min_magnitude=1, max_magnitude=900))
def test_a_square_may_leave_the_picture(centre, side):
    crop = cut(np.full((60, 80, 3), 200, np.uint8), Square(centre, side), 16, "L")
    inside = 1 < centre.real - abs(side) < centre.real + abs(side) < 79 and 1 < centre.imag - abs(side) < 59 - 2 * abs(
        side
    )
    assert crop.shape == (16, 16) and set(np.unique(crop)) <= ({200} if inside else {0, 200})


def test_the_missing_extra_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    face_models.load_models.cache_clear()
    with pytest.raises(UserError, match="`faces` extra"):
        prepare(write_video(tmp_path / "a.mp4", [np.tile(numbered(5), (2, 3))] * 4), tmp_path / "corpus", video=True)
    assert not (tmp_path / "corpus").exists()


def test_models_are_fetched_once_and_verified(tmp_path, monkeypatch):
    with zipfile.ZipFile(wheel := tmp_path / "mediapipe-0.10.21-py3-none-any.whl", "w") as archive:
        archive.writestr("mediapipe/modules/a.tflite", "weights")
        archive.writestr(
            "mediapipe-0.10.21.dist-info/METADATA", "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21"
        )
        archive.writestr("mediapipe-0.10.21.dist-info/WHEEL", "Wheel-Version: 1.0")
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HUBERT_FACE_MODELS", raising=False)
    monkeypatch.setattr(face_models, "SHA256", {"a.tflite": "0" * 64})
    with pytest.raises(UserError, match=r"wrong checksum.*HUBERT_FACE_MODELS"):
        face_models.read_models()
    face_models.SHA256["a.tflite"] = hashlib.sha256(b"weights").hexdigest()
    assert face_models.read_models() == {"a.tflite": b"weights"}
    wheel.unlink()
    assert face_models.read_models() == {"a.tflite": b"weights"}
    monkeypatch.setenv("HUBERT_FACE_MODELS", str(tmp_path))
    with pytest.raises(UserError, match=r"a\.tflite is missing or damaged"):
        face_models.read_models()
    (tmp_path / "a.tflite").write_text("weights")
    assert face_models.read_models() == {"a.tflite": b"weights"}
