"""Reads a dataset that has one directory of image files per class."""

import functools
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.common.system import check_memory
from triton_pool.bench.experiments.images import read_image
from triton_pool.bench.experiments.split_detection import (
    DirectoriesByName,
    ImageDirectory,
    SplitLayout,
    normalize_name,
)

_UNSUPPORTED_SUFFIXES = {".cr2", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".nii"}
_MAX_UNSCALED_SIZE = 512
_FILES_PER_TASK = 1000
_HOLDOUT_INTERVAL = 5


class RawSplit(NamedTuple):
    images: np.ndarray  # (N, C, H, W)
    labels: np.ndarray


class RawDataset(NamedTuple):
    """A dataset in host memory, as a reader returns it."""

    train: RawSplit
    test: RawSplit
    class_names: tuple[str, ...] = ()  # Empty if the format has only numeric labels.
    bit_depths: tuple[int, ...] = (8,)
    notes: tuple[str, ...] = ()  # Extra lines for the summary.


def read_class_directories(layout: SplitLayout, roots: list[ImageDirectory], size: int | None) -> RawDataset:
    """Read the images of `layout`, which was detected in `roots`, and scale them to `size` if it is given."""
    _check_class_formats(layout, roots)
    directories = list(layout.train.values())
    train_location = _get_split_location(layout.train)
    if layout.test:
        directories += layout.test.values()
        image_counts = [len(directory.images) for directory in directories]
        is_test = np.repeat(np.arange(len(directories)) >= len(layout.train), image_counts)
        split_note = f"Training on {train_location}, and testing on {_get_split_location(layout.test)}"
    else:
        for directory in directories:
            if len(directory.images) < 2:
                raise UsageError(
                    f"{directory.path} has one image; a class needs one to train on and one to test on"
                )
        image_counts = [len(directory.images) for directory in directories]
        # The split must be the same for every seed, and in every release.
        is_test = np.concatenate([np.arange(count) % _HOLDOUT_INTERVAL == 0 for count in image_counts])
        split_note = f"Testing on every fifth image of each class in {train_location}"
    paths = [path for directory in directories for path in directory.images]
    images, bit_depths = _read_images(paths, size)
    labels = np.repeat(np.arange(len(directories)) % len(layout.train), image_counts)
    return RawDataset(
        train=RawSplit(images[~is_test], labels[~is_test]),
        test=RawSplit(images[is_test], labels[is_test]),
        class_names=tuple(layout.train),
        bit_depths=bit_depths,
        notes=(split_note, *_describe_skipped_files(roots, set(paths))),
    )


def _get_split_location(classes: DirectoriesByName) -> Path:
    """Return the parent of the class directories, or a pattern such as `root/*/train` if they have none."""
    first, second, *_ = (directory.path for directory in classes.values())
    if first.parent == second.parent:
        return first.parent
    return first.parents[1] / "*" / first.name


def _check_class_formats(layout: SplitLayout, roots: list[ImageDirectory]) -> None:
    """Reject a class with only unsupported images, which would otherwise be silently absent from `layout`."""
    unsupported_paths = [
        path for root in roots for path in root.other_files if path.suffix.lower() in _UNSUPPORTED_SUFFIXES
    ]
    for classes in filter(None, (layout.train, layout.test)):
        location = _get_split_location(classes)
        for path in unsupported_paths:
            if location in path.parent.parents:
                class_name = normalize_name(path.relative_to(location).parts[0])
                if class_name not in classes:
                    raise UsageError(
                        f"{location / class_name} has only {path.suffix} images; convert them to PNG or TIFF"
                    )


def _describe_skipped_files(roots: list[ImageDirectory], used_paths: set[Path]) -> list[str]:
    notes = []
    if unused := [path for root in roots for path in root.images if path not in used_paths]:
        notes.append(f"Skipped {len(unused)} images outside those class directories, such as {unused[0]}")
    if other_files := [path for root in roots for path in root.other_files]:
        suffix_counts = Counter(path.suffix.lower() or path.name for path in other_files).most_common(5)
        listing = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts)
        notes.append(f"Skipped {len(other_files)} files that are not supported images: {listing}")
    return notes


def _read_images(paths: list[Path], size: int | None) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the stacked images and the distinct bit depths of their files.

    The stack has one channel only if every file has, and is uint8 only if no file exceeds 8 bits.
    """
    if size is not None:
        # The decoded images and their stack at 1 byte per pixel, plus the float32 copies of one image.
        check_memory(f"--size {size} on {len(paths)} images", (2 * len(paths) + 12) * size**2)
    read_one = functools.partial(_read_scaled_image, size=size)
    worker_count = min(os.cpu_count() or 1, len(paths) // _FILES_PER_TASK)
    if worker_count > 1:
        with ProcessPoolExecutor(worker_count) as executor:
            decoded = list(executor.map(read_one, paths, chunksize=_FILES_PER_TASK))
    else:
        decoded = list(map(read_one, paths))
    images, bit_depths = zip(*decoded, strict=True)

    channel_counts = [len(image) for image in images]
    max_channels = max(channel_counts)
    for path, image in zip(paths, images, strict=True):
        if image.shape[1:] != images[0].shape[1:]:
            raise UsageError(f"{paths[0]} and {path} differ in size; pass --size to scale all images")
        broadcasts_to_rgb = len(image) == 1 and max_channels == 3
        if len(image) != max_channels and not broadcasts_to_rgb:
            other_path = paths[channel_counts.index(max_channels)]
            raise UsageError(f"{other_path} has {max_channels} channels, but {path} has {len(image)}")
    dtype = np.float32 if max(bit_depths) > 8 else np.uint8
    stack = np.empty((len(images), max_channels, *images[0].shape[1:]), dtype)
    for index, image in enumerate(images):
        stack[index] = image
    return stack, tuple(sorted(set(bit_depths)))


def _read_scaled_image(path: Path, size: int | None) -> tuple[np.ndarray, int]:
    """Return the pixels and the bit depth. White is 255 at every depth, so one array can mix depths."""
    pixels, bit_depth = read_image(path)
    if size is not None:
        planes = [ImageOps.fit(Image.fromarray(channel), (size, size)) for channel in pixels]
        pixels = np.stack([np.asarray(plane) for plane in planes])
    elif max(pixels.shape[1:]) > _MAX_UNSCALED_SIZE:
        raise UsageError(
            f"{path} exceeds {_MAX_UNSCALED_SIZE} pixels in height or width; pass --size, such as --size 64"
        )
    pixels = pixels.clip(0, 1) * 255
    if bit_depth <= 8:
        pixels = pixels.round().astype(np.uint8)
    return pixels, bit_depth
