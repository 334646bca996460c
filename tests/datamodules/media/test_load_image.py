import base64
import io

import numpy as np
import pytest
from mmrl.datamodules import load_image
from PIL import Image

from mmrl.utils.errors import RecordError
from tests.helpers import picture, shared


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def test_every_kind_of_source_gives_the_same_image(tmp_path):
    image, path = picture(0), tmp_path / "a.png"
    image.save(path)
    data = path.read_bytes()
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    for source in (
        image,
        path,
        str(path),
        data,
        uri,
        {"bytes": data, "path": None},
        {"bytes": None, "path": str(path)},
    ):
        assert np.array_equal(load_image(source), image)


def test_all_eight_exif_orientations_come_out_upright():
    first, *others = (np.asarray(load_image(path), float) for path in sorted(shared("samples/exif").glob("*.jpg")))
    assert len(others) == 7
    assert all(np.abs(other - first).mean() < 5 for other in others)


def test_a_rotation_tag_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = picture(0, 6, 4)
    assert np.array_equal(load_image(load_image(encoded(image, exif=exif))), np.rot90(image, -1))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), 255),
        (encoded(Image.new("LA", (2, 2), (0, 128))), 127),
        (encoded(Image.new("P", (2, 2), 0), transparency=0), 255),
        (encoded(Image.new("I;16", (2, 2), 32896)), 128),
        (encoded(Image.new("F", (2, 2), 0.2), "TIFF"), 51),
        (encoded(Image.new("CMYK", (2, 2), (0, 0, 0, 255)), "TIFF"), 0),
        (encoded(Image.new("1", (2, 2), 1)), 255),
    ],
    ids=["RGBA", "LA", "palette", "16-bit", "float", "CMYK", "1-bit"],
)
def test_every_mode_becomes_rgb_as_it_would_look(data, expected):
    assert load_image(data).getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize("keep", [0, 500])
def test_an_empty_or_truncated_file_is_named(tmp_path, keep):
    (tmp_path / "cut.png").write_bytes(encoded(picture(0))[:keep])
    with pytest.raises(RecordError, match=r"cut\.png' cannot be read"):
        load_image(tmp_path / "cut.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_an_enormous_image_is_rejected_from_its_header(side):
    with pytest.raises(RecordError, match="over the limit of 150,000,000 pixels"):
        load_image(f"P5 {side} {side} 255\n".encode())


def test_postscript_is_not_run():
    with pytest.raises(RecordError, match="PostScript is a program"):
        load_image(encoded(picture(0), "EPS"))
