"""Decodes an image file, keeping all its channels and its bit depth."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from triton_pool.bench.common.messages import UsageError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries

_ROUNDING_TOLERANCE = 1e-6
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_IMAGE_AXES = "CSYX"  # Microscopy channels, samples of a pixel, rows, columns.
_PNG_BIT_DEPTH_OFFSET = 24


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # float32 (C, H, W), where black is 0 and white is 1.
    bit_depth: int  # Of one sample in the file.


def read_image(path: Path) -> DecodedImage:
    """Decode `path`, apply its EXIF orientation, and composite any transparency over white."""
    try:
        image = _decode_file(path)
    except ModuleNotFoundError:  # The CLI reports a missing optional dependency.
        raise
    except Exception as error:  # Each codec raises its own exception types, even struct.error.
        raise UsageError(f"cannot read the image {path}: {error}") from error
    if not 0 <= image.pixels.min() <= image.pixels.max() <= 1 + _ROUNDING_TOLERANCE:
        raise UsageError(
            f"{path} has values outside the supported range, which is 0 to 65535 for integers and 0 to 1 "
            "for floats; shift or scale them into that range"
        )
    return image


def _decode_file(path: Path) -> DecodedImage:
    content = path.read_bytes()
    if content.startswith(_TIFF_SIGNATURES):
        return _decode_tiff(path)
    with Image.open(path) as image:
        frame_count = getattr(image, "n_frames", 1)
        # The extra frames of a camera's JPEG (MPO) are previews, depth maps or gain maps.
        if frame_count > 1 and image.format != "MPO":
            raise ValueError(f"it is an animation of {frame_count} frames; save one image per file")
        bit_depth = _parse_bit_depth(image, content)
        if bit_depth <= 8:
            return _decode_with_pillow(image)
        if image.format == "PPM":
            raise ValueError("16-bit colour is read from PNG and TIFF only; convert it to one of those")
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    import imagecodecs  # Optional, and needed only above 8 bits.

    samples = imagecodecs.imread(content, str(image.format))
    pixels = np.atleast_3d(samples).transpose(2, 0, 1) / np.float32(2**bit_depth - 1)
    if len(pixels) in (2, 4):
        color, alpha = pixels[:-1], pixels[-1]
        pixels = color * alpha + (1 - alpha)
    return DecodedImage(_apply_exif_orientation(pixels, orientation), bit_depth)


def _parse_bit_depth(image: Any, content: bytes) -> int:
    """Return the bit depth in the header of a format that Pillow truncates to 8 bits, and otherwise 8.

    Neither Pillow nor imagecodecs reports it.
    """
    if image.format == "PNG":
        return content[_PNG_BIT_DEPTH_OFFSET]
    if image.format == "AVIF":
        # `high_bitdepth` and `twelve_bit`, in the third byte of the AV1 configuration box.
        flags = content[content.index(b"av1C") + 6] & 0x60
        return {0x40: 10, 0x60: 12}.get(flags, 8)
    if image.format == "PPM" and image.mode == "RGB" and isinstance(image.tile[0].args, tuple):
        *_, max_value = image.tile[0].args
        return max_value.bit_length()
    return 8


def _decode_with_pillow(image: Image.Image) -> DecodedImage:
    ImageOps.exif_transpose(image, in_place=True)
    # `convert` would clip greyscale of more than 8 bits, as in a PGM file, to 255.
    if image.mode == "F":
        return DecodedImage(np.asarray(image, np.float32)[None], 32)
    if image.mode.startswith("I"):
        return DecodedImage(np.asarray(image, np.float32)[None] / 65535, 16)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(image.convert(mode), np.float32) / 255
    return DecodedImage(np.atleast_3d(pixels).transpose(2, 0, 1), 8)


def _apply_exif_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    planes = [Image.fromarray(channel) for channel in pixels]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(plane, in_place=True)
    return np.stack([np.asarray(plane) for plane in planes])


def _decode_tiff(path: Path) -> DecodedImage:
    from tifffile import EXTRASAMPLE, TiffFile  # Optional, and needed only for TIFF files.

    with TiffFile(path) as tiff:
        series = _select_main_series(tiff)
        page = series.keyframe
        samples = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [-2, -1])
        samples = samples.reshape(-1, *samples.shape[-2:])
        # Samples of unequal bit depths are decoded to the full range of their dtype.
        bit_depth = page.bitspersample if isinstance(page.bitspersample, int) else 8 * samples.itemsize
        white_level = 1 if samples.dtype.kind == "f" else 2 ** min(bit_depth, 16) - 1
        channels = samples.astype(np.float32) / white_level
        extra_kinds = page.extrasamples
        color_channels, extra_channels = np.split(channels, [len(channels) - len(extra_kinds)])
        color_channels = _convert_tiff_colors(page, color_channels, samples)
        orientation = page.tags.valueof("Orientation")
    is_data_channel = [kind == EXTRASAMPLE.UNSPECIFIED for kind in extra_kinds]
    pixels = np.concatenate([color_channels, extra_channels[is_data_channel]])
    for kind, alpha in zip(extra_kinds, extra_channels, strict=True):
        if kind != EXTRASAMPLE.UNSPECIFIED:
            premultiplied = pixels if kind == EXTRASAMPLE.ASSOCALPHA else pixels * alpha
            pixels = premultiplied + (1 - alpha)
    return DecodedImage(_apply_exif_orientation(pixels, orientation), max(bit_depth, 8))


def _convert_tiff_colors(page: "TiffPage", channels: np.ndarray, raw_samples: np.ndarray) -> np.ndarray:
    """Convert `channels` from the colour space of `page` to greyscale or RGB."""
    from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

    color_space = page.photometric
    is_interleaved_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    if color_space == PHOTOMETRIC.YCBCR and is_interleaved_jpeg:  # The JPEG decoder returns RGB.
        return channels
    if color_space in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return channels
    if color_space == PHOTOMETRIC.MINISWHITE:
        return 1 - channels
    if color_space == PHOTOMETRIC.PALETTE and len(channels) == 1 and page.colormap is not None:
        return (page.colormap >> 8).take(raw_samples[0], axis=1).astype(np.float32) / 255
    if color_space == PHOTOMETRIC.SEPARATED and len(channels) == 4:  # CMYK
        return (1 - channels[:3]) * (1 - channels[3])
    raise ValueError(f"its colours are stored as {PHOTOMETRIC(color_space).name}; save it as grey or RGB")


def _select_main_series(tiff: "TiffFile") -> "TiffPageSeries":
    """Return the largest image. Raise ValueError unless all the others are masks or previews."""
    images = [series for series in tiff.series if not series.keyframe.is_mask]
    if not images:
        raise ValueError("it contains no image")
    main_series, *other_series = sorted(images, key=_count_pixels, reverse=True)
    pixel_count = _count_pixels(main_series)
    page_count = math.prod(
        size
        for axis, size in zip(main_series.axes, main_series.shape, strict=True)
        if axis not in _TIFF_IMAGE_AXES
    )
    for series in other_series:
        # Some writers don't flag their thumbnail as reduced, so its size counts too.
        is_preview = series.keyframe.is_reduced or 3 * _count_pixels(series) <= pixel_count
        if not is_preview:
            page_count += 1
    remedy = "save one image per file, with all its channels"
    if page_count > 1:
        raise ValueError(f"it is a stack of {page_count} pages; {remedy}")
    if main_series.is_multifile or any(page is None for page in main_series.pages):
        raise ValueError(f"its channels are split across several files; {remedy}")
    if pixel_count > 2 * (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError(f"it has {pixel_count} pixels; split it into tiles")
    return main_series


def _count_pixels(series: "TiffPageSeries") -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth
