import base64
import logging
import signal
from importlib.util import find_spec

import numpy as np
import pytest
from mmrl.datamodules import load_video, read_samples
from mmrl.datamodules.media import decoder_process as decoder_module
from mmrl.datamodules.media.decode_frames import choose_frames
from PIL import Image

from mmrl.records.clip import Clip
from mmrl.utils.errors import ConfigError, RecordError
from tests.datamodules.clips import numbered, numbers, write_clip
from tests.helpers import shared

either_decoder = pytest.mark.parametrize("decoder", ["auto", "pyav"])


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Thirty frames, a tenth of a second apart."""
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4")


@either_decoder
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 4, 8, 12, 17, 21, 25, 29]),
        ({"num_frames": 3}, [0, 15, 29]),
        ({"num_frames": 1}, [15]),
        ({"num_frames": 99}, list(range(30))),
        ({"fps": 2}, [0, 5, 10, 15, 20, 25]),
        ({"fps": 2, "max_frames": 2}, [0, 29]),
        ({"fps": 20, "end": 0.3}, [0, 1, 2, 3]),
        ({"num_frames": 3, "start": 1.3, "end": 2.5}, [13, 19, 25]),
        ({"num_frames": 2, "start": 2.65, "end": 60}, [27, 29]),
        ({"start": 1.32, "end": 1.38}, [13]),
    ],
)
def test_the_chosen_frames_come_with_their_true_times(clip, decoder, options, expected):
    found = load_video(clip, decoder=decoder, **options)
    assert (found.frames.dtype, found.frames.shape[1:]) == (np.uint8, (64, 96, 3))
    assert numbers(found) == expected
    assert found.times == pytest.approx([number / 10 for number in expected])


def test_chosen_frames_are_distinct_ordered_and_as_many_as_can_be():
    stream = np.random.default_rng(0)
    for _ in range(300):
        times = np.cumsum(stream.exponential(size=stream.integers(1, 30)) ** 3 + 1e-3)
        times, count = times - times[0], int(stream.integers(2, 20))
        chosen = choose_frames(times, num_frames=count, fps=None, max_frames=64, start=None, end=None)
        assert chosen == sorted(set(chosen))
        assert (len(chosen), chosen[0], chosen[-1]) == (min(count, len(times)), 0, len(times) - 1)


@either_decoder
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_evenly_in_time(tmp_path, decoder, name):
    path = write_clip(tmp_path / name, times=[*range(0, 1000, 50), 2000, 3100, 4000])
    found = load_video(path, 5, decoder=decoder)
    assert (numbers(found), found.times) == ([0, 19, 20, 21, 22], pytest.approx([0, 0.95, 2, 3.1, 4]))


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libsvtav1"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.ts", "libx264")],
    ids=["AV1", "VP9", "MPEG-4 in AVI", "H.264 in AVI", "MPEG-TS"],
)
def test_other_codecs_and_containers(tmp_path, name, codec):
    found = load_video(write_clip(tmp_path / name, codec=codec), 3)
    assert (numbers(found), found.times) == ([0, 15, 29], pytest.approx([0, 1.5, 2.9]))


def test_frames_that_an_edit_list_hides_stay_hidden(tmp_path):
    found = load_video(write_clip(tmp_path / "a.mp4", first=-5), 3)
    assert (numbers(found), found.times) == ([5, 17, 29], pytest.approx([0, 1.2, 2.4]))


@either_decoder
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_a_rotated_clip_comes_out_upright(tmp_path, decoder, degrees, mirrored):
    found = load_video(write_clip(tmp_path / "a.mp4", 2, rotation=(degrees, mirrored)), decoder=decoder)
    expected = np.rot90(numbered(1), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(found.frames[1].astype(int) - expected).mean() < 3


@either_decoder
def test_a_clip_of_one_frame(tmp_path, decoder):
    found = load_video(write_clip(tmp_path / "a.mp4", 1), decoder=decoder)
    assert (numbers(found), found.times) == ([0], [0])


@pytest.mark.parametrize(
    ("name", "options", "share", "message"),
    [
        ("a.mp4", {}, 0, "is empty"),
        ("a.mp4", {}, 0.5, r"cannot be read \(PyAV: Invalid data"),
        ("a.mp4", {"movflags": "faststart"}, 0.8, "is truncated: it states 20.0 s"),
        ("a.mkv", {}, 0.7, "is truncated: it states 20.0 s"),
        ("a.avi", {}, 0.6, "is truncated: it states 20.0 s"),
    ],
)
def test_an_empty_or_cut_file_is_named(tmp_path, clip, name, options, share, message):
    path = write_clip(tmp_path / name, 200, **options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(RecordError, match=f"{name}' {message}"):
        load_video(path)
    assert numbers(load_video(clip, 2)) == [0, 29]


@either_decoder
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_tags_that_are_not_in_utf_8_do_no_harm(tmp_path, decoder, name):
    path = write_clip(tmp_path / name, codec="mpeg4", title="MARK")
    assert b"MARK" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"MARK", b"\xff\x8c\xe9x"))
    assert numbers(load_video(path, 2, decoder=decoder)) == [0, 29]


@pytest.fixture
def fake_decord(tmp_path, monkeypatch):
    """Has the next decoding process find a decord whose reader does something else."""

    def install(action):
        (tmp_path / "decord.py").write_text(f"import os\ndef VideoReader(*args, **kwargs):\n    {action}\n")
        monkeypatch.syspath_prepend(tmp_path)
        decoder_module._process().close()

    yield install
    vars(decoder_module._local).clear()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("9**9**9", "not done within the limit of 1 s"),
        ("os.abort()", "crashed"),
        ("raise OSError('no')", "OSError: no"),
    ],
)
def test_pyav_takes_over_when_decord_hangs_crashes_or_raises(clip, fake_decord, caplog, action, cause):
    fake_decord(action)
    assert numbers(load_video(clip, 2, decode_timeout=1)) == [0, 29]
    assert f"after a failure (decord on h264: {cause})" in caplog.text


def test_when_both_decoders_fail_the_first_error_is_kept(tmp_path, fake_decord):
    path = write_clip(tmp_path / "a.mp4")
    fake_decord("open(args[0], 'w').write('spoilt'); raise OSError('the first')")
    with pytest.raises(RecordError, match=r"decord on h264: OSError: the first; PyAV: Invalid data"):
        load_video(path)


def test_a_decoder_that_never_answers_is_killed_and_replaced(clip):
    load_video(clip, 2)
    stuck = decoder_module._process().process
    stuck.send_signal(signal.SIGSTOP)
    with pytest.raises(RecordError, match=r"a\.mp4' cannot be read .*limit of 0.2 s.*decode_timeout"):
        load_video(clip, decode_timeout=0.2)
    assert stuck.returncode == -signal.SIGKILL
    assert numbers(load_video(clip, 2)) == [0, 29]


@pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
def test_the_decoder_is_the_one_asked_for(clip, caplog):
    caplog.set_level(logging.DEBUG, "mmrl")
    load_video(clip), load_video(clip, decoder="pyav")
    assert [message.split()[0] for message in caplog.messages] == ["decord", "PyAV"]


def test_every_kind_of_source_gives_the_same_clip(clip, tmp_path):
    data, frames = clip.read_bytes(), [numbered(number) for number in range(30)]
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    for source in (
        str(clip),
        data,
        "data:video/mp4;base64," + base64.b64encode(data).decode(),
        {"bytes": data, "path": None},
        {"type": "video", "video": str(clip), "fps": None},
        {"video": [tmp_path / f"{number}.png" for number in range(30)], "fps": 10},
        {"video": tmp_path, "frame_rate": 10},
        {"video": np.stack(frames), "sample_fps": 10},
    ):
        found = load_video(source, 3, max_pixels=100)
        assert (numbers(found), found.times, found.max_pixels) == ([0, 15, 29], pytest.approx([0, 1.5, 2.9]), 100)


def test_a_records_own_settings_win_but_cannot_raise_a_budget(clip):
    assert numbers(load_video({"video": clip, "nframes": 2, "video_start": 1, "video_end": 2}, fps=5)) == [10, 20]
    found = load_video({"video": clip, "fps": 10, "max_frames": 20, "max_pixels": 900}, max_frames=2, max_pixels=400)
    assert (len(found), found.max_pixels) == (2, 400)


def test_frames_without_a_rate_are_a_second_apart_and_say_so():
    frames = [numbered(0), numbered(1)]
    with pytest.warns(UserWarning, match="no frame rate"):
        assert load_video(frames).times == [0, 1]
    assert load_video(frames, frame_rate=4).times == [0, 0.25]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"start": 3.5}, "ends at 3 s, before its start time of 3.5 s"),
        ({"start": 2, "end": 1}, "must come before end"),
        ({"fps": "fast"}, "fps must be a number above 0"),
        ({"fps": 1, "nframes": 2}, "both fps and num_frames"),
        ({"strat": 1}, "unknown key 'strat'. Did you mean start"),
        ({"video": "absent.mp4"}, "does not exist"),
        ({"video": 5}, "is 5. Give a path"),
        ({"video": []}, "has no frames"),
        ({"video": [numbered(0), numbered(0)[:10]]}, "frames of 96 x 64 and 96 x 10"),
        ({"video": Clip(np.zeros((1, 4, 4, 3)), [0])}, "uint8"),
    ],
)
def test_a_bad_source_is_explained(clip, source, message):
    with pytest.raises(RecordError, match=message):
        load_video({"video": clip, **source}, frame_rate=1)


@pytest.mark.parametrize("options", [{"num_frames": 0}, {"fps": -1}, {"max_pixels": 0.5}, {"decoder": "cv2"}])
def test_a_bad_argument_is_refused(clip, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        load_video(clip, **options)


@pytest.mark.parametrize(
    ("name", "size", "last"),
    [
        ("bigbuckbunny", (720, 1280), 131 / 25),
        ("bikes", (272, 640), 249 / 25),
        ("carphone_distorted", (144, 176), 3.97),
    ],
)
def test_the_real_clips_load_alike_with_both_decoders(name, size, last):
    first, second = (load_video(shared(f"samples/clips/{name}.mp4"), 4, decoder=each) for each in ("auto", "pyav"))
    assert (first.frames.shape, first.times[-1]) == ((4, *size, 3), pytest.approx(last, abs=1e-3))
    assert first.times == second.times
    assert np.abs(first.frames.astype(np.int16) - second.frames).mean() < 1


def test_the_digit_clips_show_three_different_digits_and_the_answer_last():
    scans = read_samples("builtin:digits@val")
    pictures = np.stack([np.asarray(each.images[0], np.int16)[::8, ::8] for each in scans])
    samples = read_samples("builtin:digit-order@val")
    assert sorted(each.answer for each in samples) == sorted("0123456789" * 10)
    for each in samples[:20]:
        found = load_video(each.videos[0])
        gaps = [np.abs(pictures - frame[::8, ::8, 0]).mean(axis=(1, 2)) for frame in found.frames]
        shown = [scans[int(gap.argmin())].answer for gap in gaps]
        assert max(gap.min() for gap in gaps) < 2
        assert (found.frames.shape, found.times) == ((3, 256, 256, 3), [0, 1, 2])
        assert (len(set(shown)), shown[-1], each.question) == (3, each.answer, "Which digit is shown last?")
