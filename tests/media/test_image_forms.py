"""An ordinary image file gives the pixels of a clean one."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from media_files import picture, saved
from PIL import Image, ImageCms

from omni_runtime import InputError
from omni_runtime.media import load_image
from omni_runtime.media.image import read_image
from omni_runtime.media.settings import ImageReading

CLEAN = picture()
IMAGE = Image.fromarray(CLEAN)
GREY = np.asarray(IMAGE.convert("L"))
DEEP = GREY.astype(np.uint16) * 257


def encoded(image, form, **options):
    if form != "HEIF":
        return saved(image, form, **options)
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, **options)
    return buffer.getvalue()


def assert_looks_like(pixels, expected, mean_error=0.0):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert np.abs(pixels.astype(int) - expected).mean() <= mean_error


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


FORMS = {"PNG": 0, "BMP": 0, "TIFF": 0, "JPEG": 3, "WEBP": 3, "AVIF": 3, "HEIF": 3, "GIF": 6}


@pytest.mark.parametrize("form", FORMS)
def test_each_format_under_a_wrong_name_and_cut_off(form, tmp_path):
    data = encoded(IMAGE, form)
    (tmp_path / "photo.wav").write_bytes(data)
    assert_looks_like(load_image(tmp_path / "photo.wav"), CLEAN, FORMS[form])
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InputError, match="cut off"):
            load_image(data[:length])


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(form, orientation):
    turned = CLEAN.transpose(1, 0, 2) if orientation > 4 else CLEAN
    flips = {2: [1], 3: [0, 1], 4: [0], 6: [0], 7: [0, 1], 8: [1]}.get(orientation, [])
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(np.flip(turned, flips)), form, exif=exif.tobytes())
    assert_looks_like(load_image(data), CLEAN, FORMS[form])


@pytest.mark.parametrize(
    ("source", "expected", "mean_error"),
    [
        (saved(IMAGE.convert("CMYK"), "JPEG"), CLEAN, 3),
        (saved(IMAGE.convert("CMYK"), "JPEG", icc_profile=b"broken"), CLEAN, 3),
        (saved(IMAGE.convert("CMYK"), "TIFF"), CLEAN, 0),
        (saved(IMAGE, "JPEG", progressive=True, exif=b"Exif\0\0broken") + b"trailer", CLEAN, 3),
        (saved(IMAGE.quantize(), "PNG"), np.asarray(IMAGE.quantize().convert("RGB")), 0),
        (saved(IMAGE, "GIF", append_images=[IMAGE.rotate(180)]), CLEAN, 6),
        (saved(IMAGE.convert("L"), "JPEG"), GREY, 2),
        (saved(Image.fromarray(GREY > 99), "PNG"), (GREY > 99) * 255, 0),
        (saved(Image.fromarray(DEEP), "PNG"), GREY, 0),
        (saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY, 0),
        (saved(Image.fromarray(DEEP.astype(np.int32)), "TIFF"), GREY, 0),
        (saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY, 0),
        (png(96, 64, 16, 2, [(row * np.uint16(257)).tobytes() for row in CLEAN]), CLEAN, 0),
        (CLEAN * np.uint16(257), CLEAN, 0),
        (CLEAN.astype(np.int64), CLEAN, 0),
        (torch.tensor(CLEAN).permute(2, 0, 1)[None].half() / 255, CLEAN, 0),
        (GREY > 99, (GREY > 99) * 255, 0),
    ],
    ids=lambda value: "",
)
def test_colour_modes_and_depths(source, expected, mean_error):
    assert_looks_like(load_image(source), expected, mean_error)


def test_an_rgb_profile_is_ignored_as_the_models_processors_ignore_it():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With its red and blue primaries swapped, a profile describes BGR pixels.
    bgr = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_looks_like(load_image(saved(IMAGE, "PNG", icc_profile=srgb)), CLEAN)
    assert_looks_like(load_image(saved(IMAGE, "PNG", icc_profile=b"broken")), CLEAN)
    for image in (IMAGE, IMAGE.convert("RGBA")):
        assert_looks_like(load_image(saved(image, "PNG", icc_profile=bgr)), CLEAN)


@pytest.mark.parametrize(
    ("form", "size", "reduced"),
    [
        ("JPEG", (2480, 3508), (1448, 2048)),
        ("JPEG", (4032, 3024), (2016, 1512)),
        ("BMP", (4200, 2100), (2100, 1050)),
        ("WEBP", (4200, 2100), (2100, 1050)),
    ],
)
def test_reduction_leaves_the_size_at_which_models_read_fine_print(form, size, reduced):
    pixels = read_image(saved(IMAGE.resize(size), form, method=0), ImageReading())
    assert_looks_like(pixels, np.asarray(IMAGE.resize(reduced)), 2)


def test_transparency_is_laid_on_white():
    alpha = np.repeat([0, 128, 255], 32)[None].repeat(64, 0).astype(np.uint8)
    rgba = Image.fromarray(np.dstack([CLEAN, alpha]))
    blended = 255 + (CLEAN - 255.0) * alpha[..., None] / 255
    for form in ("PNG", "TIFF", "WEBP", "AVIF", "HEIF"):
        assert_looks_like(load_image(encoded(rgba, form)), blended, FORMS[form] + 0.5)
    assert_looks_like(load_image(np.asarray(rgba)), blended, 0.5)
    assert_looks_like(
        load_image(saved(rgba.convert("LA"), "PNG")), 255 + (GREY - 255.0) * alpha / 255, 0.5
    )
    keyed = Image.fromarray(np.array([[0, 80]], np.uint8))
    for image, form in ((keyed, "PNG"), (keyed.convert("P"), "PNG"), (keyed.convert("P"), "GIF")):
        assert load_image(saved(image, form, transparency=0))[0, :, 0].tolist() == [255, 80]
    deep = saved(Image.fromarray(np.array([[7, 80 * 257]], np.uint16)), "PNG", transparency=7)
    assert load_image(deep)[0, :, 0].tolist() == [255, 80]


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3), (4, 4), (20000, 1), (1, 20000)])
def test_tiny_and_thin_images(size):
    pixels = picture(*size)
    assert_looks_like(load_image(saved(Image.fromarray(pixels), "PNG")), pixels)
    assert_looks_like(load_image(pixels), pixels)


def test_fifty_megapixels_are_reduced_unless_that_is_turned_off():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(IMAGE.resize((8688, 5792)), "JPEG", exif=exif)
    upright = IMAGE.rotate(-90, expand=True)
    assert_looks_like(read_image(data, ImageReading()), np.asarray(upright.resize((1448, 2172))), 2)
    assert read_image(data, ImageReading(reduce_above_pixels=0)).shape == (8688, 5792, 3)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "GIF"])
@pytest.mark.parametrize(("limit", "factor"), [(6144, 1), (6143, 2), (1535, 4), (24, 16)])
def test_reduction_halves_a_file_until_it_is_within_the_limit(form, limit, factor):
    pixels = read_image(saved(IMAGE, form), ImageReading(reduce_above_pixels=limit))
    assert_looks_like(pixels, np.asarray(IMAGE.reduce(factor)), 8)


@pytest.mark.parametrize("side", [15_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    tracemalloc.start()
    with pytest.raises(InputError, match=r"pixels.* limit"):
        load_image(png(side, side, 8, 2, []))  # It has no pixels to decode.
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()


def test_a_phones_200_megapixels():
    data = saved(Image.new("L", (16320, 12240), 90), "JPEG")
    assert_looks_like(read_image(data, ImageReading()), np.full((1530, 2040), 90))


@pytest.mark.parametrize("name", [b"Exif", b"mime", b"application/rdf"])
def test_a_damaged_heic_header_does_not_crash_the_process(name):
    exif = Image.Exif()
    exif[0x010F] = "Maker"
    data = bytearray(encoded(IMAGE, "HEIF", exif=exif.tobytes(), xmp=b"<x/>"))
    assert_looks_like(load_image(data), CLEAN, 3)
    data[data.index(name) + 1] = 0xE9
    with pytest.raises(InputError, match="damaged"):
        load_image(data)


def test_postscript_is_not_handed_to_another_program():
    with pytest.raises(InputError, match="not an image"):
        load_image(saved(IMAGE, "EPS"))
