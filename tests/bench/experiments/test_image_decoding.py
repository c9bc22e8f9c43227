"""Decoding image files of each format, colour space and bit depth."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.images import read_image

GRAYSCALE = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
CHANNELS_16_BIT = np.random.default_rng(0).integers(0, 4096, (13, 5, 6), np.uint16)
NORMALIZED = CHANNELS_16_BIT / 65535
RGBA_OVER_WHITE = NORMALIZED[:3] * NORMALIZED[3] + 1 - NORMALIZED[3]
CHANNELS_8_BIT = (CHANNELS_16_BIT >> 4).astype(np.uint8)
RGB = np.moveaxis(CHANNELS_8_BIT[:3], 0, 2)


def interleave_channels(channel_count):
    """Return the first `channel_count` of `CHANNELS_16_BIT` as (H, W, C)."""
    return np.ascontiguousarray(CHANNELS_16_BIT[:channel_count].transpose(1, 2, 0))


def assert_decodes_to(name, expected, bit_depth=16):
    image = read_image(Path(name))
    np.testing.assert_allclose(image.pixels, expected, rtol=1e-6)
    assert image.bit_depth == bit_depth


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "CMYK"])
def test_8_bit_modes_decode_to_same_pixels(mode):
    Image.fromarray(GRAYSCALE).convert(mode).save("image.tiff")
    channel_count = 1 if mode.startswith("L") else 3
    assert_decodes_to("image.tiff", [GRAYSCALE / 255] * channel_count, bit_depth=8)


@pytest.mark.parametrize("strip", [GRAYSCALE[:1], GRAYSCALE[:, :1]], ids=["row", "column"])
def test_tiff_with_one_row_or_column_keeps_both_axes(strip):
    Image.fromarray(strip).save("strip.tiff")
    assert_decodes_to("strip.tiff", [strip / 255], bit_depth=8)


def test_transparency_becomes_white_and_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GRAYSCALE)).convert("P").save("rotated.png", exif=exif, transparency=10)
    assert_decodes_to("rotated.png", [np.where(GRAYSCALE == 10, 255, GRAYSCALE) / 255] * 3, bit_depth=8)
    Image.fromarray(np.rot90(CHANNELS_16_BIT[0])).save(
        "image.png", exif=exif, transparency=int(CHANNELS_16_BIT[0, 1, 2])
    )
    assert_decodes_to(
        "image.png", np.where(CHANNELS_16_BIT[:1] == CHANNELS_16_BIT[0, 1, 2], 1, NORMALIZED[:1])
    )


@pytest.mark.parametrize("name", ["image.png", "image.tiff", "image.pgm"])
def test_16_bit_grayscale_keeps_bit_depth(name):
    Image.fromarray(CHANNELS_16_BIT[0]).save(name)
    assert_decodes_to(name, NORMALIZED[:1])


@pytest.mark.parametrize(
    ("channel_count", "expected"),
    [(2, NORMALIZED[:1] * NORMALIZED[1] + 1 - NORMALIZED[1]), (3, NORMALIZED[:3]), (4, RGBA_OVER_WHITE)],
)
def test_16_bit_png_decodes_color_and_alpha(channel_count, expected):
    Path("image.png").write_bytes(imagecodecs.png_encode(interleave_channels(channel_count)))
    assert_decodes_to("image.png", expected)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (interleave_channels(3), {"compression": "lzw", "predictor": True}, NORMALIZED[:3]),
        (
            interleave_channels(3),
            {"compression": "zstd", "bigtiff": True, "byteorder": ">", "tile": (16, 16)},
            NORMALIZED[:3],
        ),
        (CHANNELS_16_BIT[:3], {"planarconfig": "separate"}, NORMALIZED[:3]),
        (np.rot90(interleave_channels(3)), {"extratags": [("Orientation", "H", 1, 6)]}, NORMALIZED[:3]),
        (interleave_channels(4), {"extrasamples": ["unassalpha"]}, RGBA_OVER_WHITE),
        (interleave_channels(4), {"extrasamples": ["unspecified"]}, NORMALIZED[:4]),
        (interleave_channels(4), {"photometric": "separated"}, (1 - NORMALIZED[:3]) * (1 - NORMALIZED[3])),
        (interleave_channels(13), {"photometric": "minisblack", "planarconfig": "contig"}, NORMALIZED),
        (CHANNELS_16_BIT, {"photometric": "minisblack", "planarconfig": "separate"}, NORMALIZED),
        (CHANNELS_16_BIT[0], {"photometric": "miniswhite"}, 1 - NORMALIZED[:1]),
        (CHANNELS_16_BIT[0].astype(np.int16), {"photometric": "minisblack"}, NORMALIZED[:1]),
        (interleave_channels(3) / 65535, {}, NORMALIZED[:3]),
    ],
)
def test_high_bit_depth_tiff_decodes_in_each_encoding(samples, options, expected):
    tifffile.imwrite("image.tif", samples, **{"photometric": "rgb"} | options)
    assert_decodes_to("image.tif", expected, bit_depth=8 * samples.itemsize)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (np.moveaxis(CHANNELS_8_BIT[:4], 0, 2), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (
            CHANNELS_8_BIT[:4],
            {"photometric": "rgb", "extrasamples": ["unspecified"], "planarconfig": "separate"},
        ),
        (CHANNELS_8_BIT[:4], {"imagej": True, "metadata": {"axes": "CYX"}}),
        (CHANNELS_8_BIT[:4], {"imagej": True, "truncate": True, "metadata": {"axes": "CYX"}}),
        (CHANNELS_8_BIT[:4], {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    ],
    ids=["infrared", "planar infrared", "ImageJ", "ImageJ with one directory", "OME"],
)
def test_fourth_tiff_channel_is_kept(samples, options):
    tifffile.imwrite("image.tif", samples, **options)
    assert_decodes_to("image.tif", CHANNELS_8_BIT[:4] / 255, bit_depth=8)


def test_tiff_channel_after_alpha_is_kept():
    tifffile.imwrite(
        "image.tif", interleave_channels(5), photometric="rgb", extrasamples=["unassalpha", "unspecified"]
    )
    assert_decodes_to("image.tif", NORMALIZED[[0, 1, 2, 4]] * NORMALIZED[3] + 1 - NORMALIZED[3])


def write_pages(path, *pages, **shared_options):
    with tifffile.TiffWriter(path) as tiff:
        for samples, options in pages:
            tiff.write(samples, **options, **shared_options)


MAIN_PAGE = (RGB, {})
MASK_PAGE = (np.ones(RGB.shape[:2], bool), {"photometric": "mask", "subfiletype": 4})


@pytest.mark.parametrize("metadata", [{}, None], ids=["with metadata", "without metadata"])
@pytest.mark.parametrize(
    "pages",
    [
        [(RGB[:4, :4], {"subfiletype": 1}), MAIN_PAGE],
        [(RGB[::2, ::2], {}), MAIN_PAGE],
        [MAIN_PAGE, (RGB[::2, ::2], {"subfiletype": 1})],
        [MAIN_PAGE, MASK_PAGE],
        [MASK_PAGE, MAIN_PAGE],
    ],
    ids=["thumbnail first", "unmarked thumbnail first", "overview", "mask", "mask first"],
)
def test_tiff_previews_and_masks_are_skipped(pages, metadata):
    write_pages("image.tif", *pages, metadata=metadata)
    assert_decodes_to("image.tif", CHANNELS_8_BIT[:3] / 255, bit_depth=8)


@pytest.mark.parametrize(("mode", "compression"), [("1", "group4"), ("P", "tiff_lzw"), ("YCbCr", "jpeg")])
def test_compressed_tiff_matches_pillow(mode, compression):
    Image.fromarray(RGB).convert(mode).save("image.tif", compression=compression)
    with Image.open("image.tif") as image:
        expected = np.atleast_3d(image.convert("L" if mode == "1" else "RGB"))
    assert_decodes_to("image.tif", np.moveaxis(expected, 2, 0) / 255, bit_depth=8)


@pytest.mark.parametrize("bit_depth", [8, 10, 12])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_avif_keeps_bit_depth(channel_count, bit_depth):
    samples = (interleave_channels(channel_count) >> (12 - bit_depth)).astype(
        np.uint8 if bit_depth == 8 else np.uint16
    )
    Path("image.avif").write_bytes(imagecodecs.avif_encode(samples.squeeze(), 100, bitspersample=bit_depth))
    assert_decodes_to("image.avif", np.moveaxis(samples, 2, 0) / (2**bit_depth - 1), bit_depth)


def write_frames(path, image_format):
    first, *others = map(Image.fromarray, CHANNELS_8_BIT[:3])
    first.save(path, image_format, save_all=True, append_images=others)


def write_incomplete_ome_tiff(path):
    description = tifffile.OmeXml()
    description.addimage(np.uint16, (2, 5, 6), (2, 1, 1, 5, 6, 1), axes="CYX")
    tifffile.imwrite(path, CHANNELS_16_BIT[0], description=description.tostring().encode(), metadata=None)


def test_extra_mpo_frames_are_skipped():
    write_frames("multi_frame.jpg", "MPO")
    Image.fromarray(CHANNELS_8_BIT[0]).save("single_frame.jpg")
    assert_decodes_to("multi_frame.jpg", read_image(Path("single_frame.jpg")).pixels, bit_depth=8)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: tifffile.imwrite(path, CHANNELS_16_BIT), "a stack of 13 pages"),
        (
            lambda path: tifffile.imwrite(path, CHANNELS_8_BIT, volumetric=True, tile=(16, 16, 16)),
            "a stack of 13",
        ),
        (
            lambda path: tifffile.imwrite(
                path, CHANNELS_8_BIT, imagej=True, truncate=True, metadata={"axes": "ZYX"}
            ),
            "a stack of 13",
        ),
        (lambda path: write_pages(path, MAIN_PAGE, (RGB[1:], {})), "a stack of 2"),
        (lambda path: write_pages(path, MAIN_PAGE, (CHANNELS_16_BIT[0], {}), metadata=None), "a stack of 2"),
        (write_incomplete_ome_tiff, "split across several files"),
        (lambda path: write_frames(path, "GIF"), "an animation of 3 frames"),
        (lambda path: write_frames(path, "PNG"), "an animation of 3 frames"),
        (lambda path: tifffile.imwrite(path, RGB, photometric="cielab"), "stored as CIELAB"),
        (
            lambda path: tifffile.imwrite(path, -CHANNELS_16_BIT[0].astype(np.int16)),
            "outside the supported range",
        ),
        (lambda path: path.write_bytes(b"II*\0\x08"), "cannot read the image"),
        (
            lambda path: path.write_bytes(imagecodecs.png_encode(interleave_channels(3))[:80]),
            "cannot read the image",
        ),
        (
            lambda path: path.write_bytes(b"P6 6 5 65535\n" + interleave_channels(3).tobytes()),
            "PNG and TIFF only",
        ),
    ],
)
def test_unsupported_or_corrupt_image_raises_usage_error(write_file, message):
    write_file(Path("image.tif"))
    with pytest.raises(UsageError, match=message):
        read_image(Path("image.tif"))
