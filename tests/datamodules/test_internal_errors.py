"""An error of mmrl, its installation or the machine is never a bad record, and so is never skipped."""

import errno
import io
import os
import re
import resource
import subprocess
import sys
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mmrl.datamodules import VideoDataModule, load_image, load_video, read_samples
from mmrl.datamodules.media import decoder_process as decoder
from mmrl.datamodules.media import load_image as images
from PIL import Image, WebPImagePlugin

from mmrl import GRPO
from mmrl.policy.loading import load_adapter
from mmrl.utils.errors import RecordError
from mmrl.utils.internal_errors import InternalError
from tests.datamodules.clips import numbers, write_clip
from tests.helpers import clip, fit, make_module, picture, read_metrics, sample, write_jsonl


def raising(error):
    def call(*args, **kwargs):
        raise error

    return call


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4")


@pytest.fixture
def in_decoder(tmp_path, monkeypatch):
    """Has the next decoding process run some code first."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.syspath_prepend(tmp_path)
        vars(decoder._local).clear()

    yield install
    vars(decoder._local).clear()


def on_opening_a_file(action):
    """Code after which PyAV does something else for a path, and so passes the check at its start."""
    return (
        "import av, os, resource\nreal = av.open\n"
        f"def other(file, *args, **kwargs):\n    if isinstance(file, str):\n        {action}\n"
        "    return real(file, *args, **kwargs)\nav.open = other\n"
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.modules['av'] = None", "needs av, .* pip install av"),
        ("import av; av.open = lambda file, mode: 0", "built-in video failed .*unexpected keyword argument"),
        ("import av, os; av.open = lambda *a, **k: os.abort()", "did not start"),
        (on_opening_a_file("file.seek(0)"), r"a\.mp4 failed \(PyAV: AttributeError"),
        (on_opening_a_file("bytearray(2**60)"), "MemoryError"),
        (on_opening_a_file("os.kill(os.getpid(), 9)"), "was ended, with status -9"),
        (on_opening_a_file("resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))"), "Too many open files"),
    ],
    ids=["absent", "other arguments", "crashes on all", "our mistake", "no memory", "killed", "no descriptors"],
)
def test_a_broken_decoder_is_not_a_bad_video(video, in_decoder, code, message):
    in_decoder(code)
    with pytest.raises(InternalError, match=message):
        load_video(video, decoder="pyav")


def test_a_video_that_alone_crashes_the_decoder_is_a_bad_record(video, in_decoder):
    in_decoder(on_opening_a_file("os.abort()"))
    with pytest.raises(RecordError, match=r"cannot be read \(PyAV: crashed\)"):
        load_video(video, decoder="pyav")


def test_pyav_stands_in_for_a_decord_that_cannot_be_imported(video, in_decoder, tmp_path, caplog):
    (tmp_path / "decord.py").write_text("import absent_library")
    in_decoder("")
    assert numbers(load_video(video, 2)) == [0, 29]
    assert "No module named 'absent_library'" in caplog.text


def test_a_run_that_skips_bad_records_stops_with_the_traceback_from_its_worker(tiny, video, in_decoder):
    in_decoder(on_opening_a_file("file.seek(0)"))
    samples = [sample("good"), sample("bad", [b"not an image"]), sample("clip", videos=[video])]
    data = VideoDataModule(samples, batch_size=3, num_workers=1, on_bad_record="skip")
    with pytest.raises(InternalError, match="not in the data") as caught:
        fit(make_module(GRPO, tiny()), data=data)
    assert "in _probe" in caught.value.__notes__[0]


def test_check_lists_no_record_for_a_broken_installation(mmrl, video, in_decoder, tmp_path):
    in_decoder("import sys; sys.modules['av'] = None")
    status, printed = mmrl("check", write_jsonl(tmp_path / "d.jsonl", [{"problem": "?", "video": str(video)}]))
    assert (status, "pip install av" in printed, "d.jsonl:1" in printed) == (1, True, False)


def encoded(kind):
    file = io.BytesIO()
    picture(0).save(file, kind)
    return file.getvalue()


def test_a_format_that_pillow_was_built_without_is_not_a_bad_image(monkeypatch):
    jpeg, webp = encoded("JPEG"), encoded("WEBP")
    monkeypatch.delattr(Image.core, "jpeg_decoder")
    monkeypatch.setattr(WebPImagePlugin, "SUPPORTED", False)
    with pytest.raises(InternalError, match="decoder jpeg not available"):
        load_image(jpeg)
    with pytest.warns(UserWarning, match="WEBP"), pytest.raises(InternalError, match="built without WEBP"):
        load_image(webp)
    with pytest.raises(RecordError, match="cannot be read"):
        load_image(encoded("PNG")[:500])


def test_a_bug_is_not_a_bad_image(monkeypatch):
    monkeypatch.setattr(images, "_to_8_bit", lambda: 0)
    with pytest.raises(TypeError):
        load_image(Image.new("F", (2, 2)))
    monkeypatch.setattr(images.ImageOps, "exif_transpose", lambda: 0)
    with pytest.raises(InternalError, match="TypeError"):
        load_image(picture(0))


@contextmanager
def no_more_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_lack_of_descriptors_is_not_a_bad_image(tmp_path):
    picture(0).save(tmp_path / "a.png")
    with pytest.raises(InternalError, match="Too many open files"), no_more_open_files():
        load_image(tmp_path / "a.png")


def test_a_failing_mount_is_not_a_missing_file(tmp_path, video, monkeypatch):
    samples = read_samples(write_jsonl(tmp_path / "d.jsonl", [{"problem": "?", "video": str(video)}]))
    for read in (lambda: samples[0], lambda: load_video(video)):
        with monkeypatch.context() as patch, pytest.raises(InternalError, match="Stale"):  # noqa: PT012
            patch.setattr(os, "stat", raising(OSError(errno.ESTALE, "Stale file handle")))
            read()


@pytest.mark.parametrize("error", [pa.ArrowMemoryError("malloc"), pa.ArrowNotImplementedError("zstd not built")])
def test_a_pyarrow_error_is_not_a_corrupt_file(tmp_path, monkeypatch, error):
    pq.write_table(pa.table({"problem": ["?"]}), tmp_path / "d.parquet")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", raising(error))
    with pytest.raises(InternalError, match=str(error)):
        read_samples(tmp_path / "d.parquet")


@pytest.mark.parametrize("error", [ValueError("always"), TypeError("always"), ImportError("always")])
def test_a_processor_that_can_prepare_no_video_is_not_a_bad_record(family, monkeypatch, error):
    adapter = load_adapter(family, None)
    monkeypatch.setattr(adapter, "_resized", raising(error))
    with pytest.raises(InternalError, match="always"):
        adapter.prepare(sample("?", [picture(0)], videos=[clip(0)]), [picture(0)], [clip(0)])


def test_a_chat_that_the_template_rejects_is_a_bad_record(family):
    adapter = load_adapter(family, None)
    refusal = "{% if messages[0].content[1].text == 'bad' %}{{ raise_exception('Not this') }}{% endif %}"
    adapter.processor.chat_template = refusal + adapter.processor.chat_template
    with pytest.raises(RecordError, match=r"record 'bad': .*refused this record .*Not this"):
        adapter.prepare(sample("bad", [picture(0)]), [picture(0)])


def test_a_video_that_the_processor_rejects_is_a_bad_record(family):
    empty = clip(0, width=0)
    with pytest.raises(RecordError, match=r"record 'bad': .*refused this record .*0 x 64"):
        load_adapter(family, None).prepare(sample("bad", videos=[empty]), [], [empty])


def test_images_train_without_the_packages_that_an_offline_machine_lacks_and_the_rest_say_what_to_install(project):
    hidden = ["av", "datasets", "decord", "math_verify", "rouge_score"]
    (project / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    record = {"problem": "?", "answer": "1", "problem_type": "free-form"}
    write_jsonl(project / "free.jsonl", [record])
    commands = [
        "fit --config run.yaml --data VideoDataModule --data.train data.jsonl --data.batch_size 2 --data.val null",
        "check builtin:digit-order@val",
        "fit --config run.yaml --data.train some/dataset@train",
        "check --config run.yaml --model.rewards [MathAnswer]",
        "check --config run.yaml --model.rewards [VideoR1Answer] --data.train free.jsonl --data.val null",
    ]
    script = (
        "import sys, mmrl.cli\nfor command in sys.argv[1:]:\n"
        "    try: mmrl.cli.main(command.split())\n    except SystemExit: print('stopped', file=sys.stderr)"
    )
    environment = {**os.environ, "PYTHONPATH": str(project), "MMRL_CACHE": str(project / "cache")}
    done = subprocess.run([sys.executable, "-c", script, *commands], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("stopped\n")) == (0, 4), done.stderr
    assert re.findall(r"mmrl: error: .* pip install (\S+)", done.stderr) == [
        "av",
        "datasets",
        "math-verify",
        "rouge-score",
    ]
    [folder] = {file.parent for file in project.rglob("metrics.csv")}
    assert [row["step"] for row in read_metrics(folder) if "train/loss" in row] == [1, 2]
