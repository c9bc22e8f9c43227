"""Loads a whole dataset onto the device, from torchvision, IDX files or class directories."""

import functools
import gzip
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triton_pool.bench.common.messages import UsageError, escape_text
from triton_pool.bench.experiments.class_directories import RawDataset, RawSplit, read_class_directories
from triton_pool.bench.experiments.split_detection import detect_splits, scan_directory

_MAX_LISTED_CLASSES = 20
_PIXELS_PER_CHUNK = 2**22
_IDX_UINT8_MAGIC = 0x800  # The rank is added to it.


class TorchvisionDataset(NamedTuple):
    class_name: str
    location: str  # What the class reads, relative to --data-root.


NAMED_DATASETS = {
    "mnist": TorchvisionDataset("MNIST", "MNIST/raw"),
    "fashion-mnist": TorchvisionDataset("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": TorchvisionDataset("CIFAR10", "cifar-10-batches-py"),
    "svhn": TorchvisionDataset("SVHN", "{train,test}_32x32.mat"),
    "eurosat": TorchvisionDataset("EuroSAT", "eurosat/2750"),
}


class DataOptions(NamedTuple):
    """The data options of `triton-pool train`. `data` is a key of `NAMED_DATASETS`, or else a directory."""

    data: str
    data_root: Path = Path("data")
    download: bool = False
    size: int | None = None
    test_data: Path | None = None
    directories_are_classes: bool = False


class Split(NamedTuple):
    images: Tensor  # (N, C, H, W) in [0, 255]: uint8, or float32 if any file has more than 8 bits.
    labels: Tensor


@dataclass(frozen=True)
class Dataset:
    name: str
    checksum: str
    class_names: tuple[str, ...]
    train: Split
    test: Split
    summary: str

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.train.images.shape[1:])

    @property
    def device(self) -> torch.device:
        return self.train.images.device

    @functools.cached_property
    def mean_and_std(self) -> tuple[Tensor, Tensor]:
        """The statistics of each channel of the training images, shaped (C, 1, 1)."""
        images = self.train.images
        power_sums = torch.zeros(2, images.shape[1], 1, 1, dtype=torch.float64)
        for chunk in images.split(_PIXELS_PER_CHUNK // images[0].numel() + 1):
            chunk_sums = [(chunk.double() ** power).sum((0, 2, 3)) for power in (1, 2)]
            power_sums += torch.stack(chunk_sums).cpu().view_as(power_sums)
        mean, mean_square = power_sums / images[:, 0].numel()
        # One quantization step of 8 or 16 bits, so that a constant channel causes no division by zero.
        min_std = 255 / 65535 if images.is_floating_point() else 1
        variance = (mean_square - mean**2).clamp(min=min_std**2)
        return mean.float(), variance.sqrt().float()


def load_dataset(options: DataOptions, device: torch.device) -> Dataset:
    directory = Path(options.data).expanduser()
    if options.data not in NAMED_DATASETS and not directory.is_dir():
        raise UsageError(
            f"{directory.absolute()} is neither a directory nor one of {', '.join(NAMED_DATASETS)}"
        )
    try:
        if options.data in NAMED_DATASETS:
            name = options.data
            raw = _read_named_dataset(options)
        else:
            name = directory.resolve().name
            raw = _read_directory(directory, options)
    except OSError as error:
        raise UsageError(f"cannot read {options.data}: {error}") from error
    reason = f"applies to class directories only, and {options.data} has another format"
    if options.size is not None and raw.train.images.shape[2:] != (options.size, options.size):
        raise UsageError(f"--size {reason}")
    if options.test_data and not raw.class_names:
        raise UsageError(f"--test-data {reason}")
    return create_dataset(name, raw, device)


def create_dataset(name: str, raw: RawDataset, device: torch.device) -> Dataset:
    """Copy `raw` to `device`, and compute its checksum and summary."""
    if raw.train.images.shape[1:] != raw.test.images.shape[1:]:
        raise UsageError(f"the training and test images of {name} differ in size")
    checksum = 0
    splits = []
    for raw_split in (raw.train, raw.test):
        images = np.ascontiguousarray(raw_split.images)
        labels = raw_split.labels.astype("<i8")
        checksum = zlib.crc32(labels.data, zlib.crc32(images.data, checksum))
        splits.append(Split(torch.tensor(images, device=device), torch.tensor(labels, device=device)))
    train, test = splits
    max_label = int(max(raw.train.labels.max(), raw.test.labels.max()))
    class_names = raw.class_names or tuple(map(str, range(max_label + 1)))
    return Dataset(name, f"{checksum:08x}", class_names, train, test, _format_summary(name, raw, class_names))


def _format_summary(name: str, raw: RawDataset, class_names: tuple[str, ...]) -> str:
    _, channel_count, height, width = raw.train.images.shape
    class_count = len(class_names)
    train_counts = np.bincount(raw.train.labels, minlength=class_count)
    test_counts = np.bincount(raw.test.labels, minlength=class_count)
    class_entries = [
        f"{class_name} {train_count} + {test_count}"
        for class_name, train_count, test_count in zip(class_names, train_counts, test_counts, strict=True)
    ]
    if class_count > _MAX_LISTED_CLASSES:
        class_entries[_MAX_LISTED_CLASSES:] = [f"and {class_count - _MAX_LISTED_CLASSES} more"]
    channels = f"{channel_count} channels" if channel_count > 1 else f"{channel_count} channel"
    lines = [
        f"{name}: {len(raw.train.images)} training and {len(raw.test.images)} test images, "
        f"{width}×{height} pixels, {channels}, {' and '.join(map(str, raw.bit_depths))} bits",
        f"{class_count} classes (training + test images): {', '.join(class_entries)}",
        *raw.notes,
    ]
    if leaked_count := _count_leaked_test_images(raw):
        lines.append(f"{leaked_count} of the test images are also training images, which inflates accuracy")
    return "\n".join(map(escape_text, lines))


def _count_leaked_test_images(raw: RawDataset) -> int:
    test_hashes = Counter(hash(image.tobytes()) for image in raw.test.images)
    return sum(test_hashes.pop(hash(image.tobytes()), 0) for image in raw.train.images)


def _read_named_dataset(options: DataOptions) -> RawDataset:
    import torchvision  # The import takes seconds, and other datasets don't need it.

    name = options.data
    root = options.data_root.expanduser()
    class_name, location = NAMED_DATASETS[name]
    dataset_class = getattr(torchvision.datasets, class_name)
    open_dataset = functools.partial(dataset_class, str(root), download=options.download)
    try:
        if name == "svhn":
            train = open_dataset(split="train")
            test = open_dataset(split="test")
            return RawDataset(RawSplit(train.data, train.labels), RawSplit(test.data, test.labels))
        if name != "eurosat":
            train = open_dataset(train=True)
            test = open_dataset(train=False)
            return RawDataset(_convert_to_channels_first(train), _convert_to_channels_first(test))
        open_dataset()  # Only downloads or verifies EuroSAT, which consists of class directories.
    except Exception as error:  # torchvision raises anything from AssertionError to URLError.
        download_hint = "" if options.download else "pass --download to fetch it, or "
        raise UsageError(
            f"cannot load {name} from {root.absolute() / location} ({type(error).__name__}: {error}); "
            f"{download_hint}pass --data ./DIRECTORY with a copy as IDX files or class directories"
        ) from error
    return _read_directory(root / location, options)


def _convert_to_channels_first(split: Any) -> RawSplit:
    """Convert a torchvision dataset whose `data` is (N, H, W) or (N, H, W, C)."""
    channels_last = np.asarray(split.data).reshape(*split.data.shape[:3], -1)
    return RawSplit(np.moveaxis(channels_last, 3, 1), np.asarray(split.targets))


def _read_directory(directory: Path, options: DataOptions) -> RawDataset:
    if _has_idx_files(directory):
        return _read_idx_dataset(directory)
    root = scan_directory(directory)
    if not root.children:
        parents = sorted({path.parent for path in root.other_files})
        if idx_directories := list(filter(_has_idx_files, parents)):
            first, *others = idx_directories
            if others:
                raise UsageError(f"both {first} and {others[0]} contain IDX files; set --data to one of them")
            return _read_idx_dataset(first)
    test_root = scan_directory(options.test_data.expanduser()) if options.test_data else None
    layout = detect_splits(root, test_root, options.directories_are_classes)
    return read_class_directories(layout, [root, test_root] if test_root else [root], options.size)


def _has_idx_files(directory: Path) -> bool:
    return bool(_find_idx_files(directory, "(images|labels).idx[13]"))


def _find_idx_files(directory: Path, stem_pattern: str) -> list[Path]:
    regex = re.compile(rf"(?!\.).*{stem_pattern}.ubyte(\.gz)?", re.IGNORECASE)
    return [path for path in sorted(directory.iterdir()) if regex.fullmatch(path.name)]


def _read_idx_dataset(directory: Path) -> RawDataset:
    """Read a dataset in MNIST's file format."""
    return RawDataset(_read_idx_split(directory, "train"), _read_idx_split(directory, "t10k|test"))


def _read_idx_split(directory: Path, split_pattern: str) -> RawSplit:
    images = _read_idx_array(directory, f"({split_pattern})-images", rank=3)
    labels = _read_idx_array(directory, f"({split_pattern})-labels", rank=1)
    if len(images) != len(labels) or len(labels) == 0:
        raise UsageError(f"{directory} has {len(images)} {split_pattern} images and {len(labels)} labels")
    return RawSplit(images[:, None], labels)


def _read_idx_array(directory: Path, stem_pattern: str, rank: int) -> np.ndarray:
    paths = _find_idx_files(directory, f"{stem_pattern}.idx{rank}")
    # A file and its compressed copy count as one match.
    if len({path.stem if _is_gzip(path) else path.name for path in paths}) != 1:
        names = ", ".join(path.name for path in paths) or "none"
        raise UsageError(f"expected one {stem_pattern}-idx{rank}-ubyte[.gz] in {directory}; found {names}")
    path = paths[0]
    try:
        content = gzip.decompress(path.read_bytes()) if _is_gzip(path) else path.read_bytes()
        header = np.frombuffer(content, ">u4", 1 + rank)
        magic, *shape = header
        if magic != _IDX_UINT8_MAGIC + rank:
            raise ValueError(f"it lacks the IDX header of a uint8 array of rank {rank}")
        return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
