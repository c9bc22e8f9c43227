"""Scans a directory tree of images, and detects which directories are splits and which are classes.

Splits are directories that contain the same class directories. Classes that all have the same subdirectories,
such as `day` and `night`, have that structure too, so the names must also identify the training split.
"""

import functools
import itertools
import os
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from triton_pool.bench.common.file_io import FIGURE_MARKER
from triton_pool.bench.common.messages import UsageError

_IMAGE_SUFFIXES = ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "system volume information"),
    *("desktop.ini", "thumbs.db"),
}
_METADATA_BYTES = 512
_MAX_LISTED_NAMES = 5

_IMAGES_PATTERN = "images?|imgs?"
_NAME_SUFFIX_PATTERN = f"(sets?|data(set)?|split|{_IMAGES_PATTERN})"  # As in `trainset`.
_TRAIN_PATTERN = "train(ing)?"
# In order of preference.
_TEST_PATTERNS = ("test(ing)?", "val", "valid", "validat(e|ion)", "eval(uation)?|dev|hold ?out|held ?out")
_NON_TRAIN_PATTERN = "|".join((*_TEST_PATTERNS, "pred(ict(ions?)?)?|unlabell?ed|unsupervised"))
_NON_CLASS_PATTERN = f"{_IMAGES_PATTERN}|data(set)?|test(ing)?|validation|val|unlabell?ed"
_CLASSES_HINT = "if its subdirectories are the classes, pass --folders-are-classes"

type DirectoriesByName = dict[str, ImageDirectory]


@dataclass(frozen=True, eq=False)
class ImageDirectory:
    path: Path
    direct_images: list[Path]
    children: DirectoriesByName  # Only those that contain images.
    other_files: list[Path]  # At any depth.

    @functools.cached_property
    def images(self) -> list[Path]:
        """The images at any depth. The test split and the data checksum depend on their order."""
        return self.direct_images + [path for child in self.children.values() for path in child.images]

    def skip_wrappers(self) -> "ImageDirectory":
        """Descend through directories that only wrap another one, as extracting an archive creates them."""
        if len(self.children) == 1:
            (child,) = self.children.values()
            if len(child.images) > len(self.direct_images):
                return child.skip_wrappers()
        return self


class SplitLayout(NamedTuple):
    """The class directories of each split."""

    train: DirectoriesByName
    test: DirectoriesByName | None  # None if the test images must be held out from `train`.


def normalize_name(name: str) -> str:
    """Return `name` in Unicode form NFC. macOS stores accented letters in NFD, and other systems in NFC."""
    return unicodedata.normalize("NFC", name)


def scan_directory(path: Path, ancestors: tuple[Path, ...] = ()) -> ImageDirectory:
    """List the files below `path`, except hidden files, system files and figures that triton-pool wrote."""
    ancestors = (*ancestors, path.resolve())
    directory = ImageDirectory(path, direct_images=[], children={}, other_files=[])
    with os.scandir(path) as listing:
        entries = sorted(listing, key=lambda entry: (normalize_name(entry.name), entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
            continue
        entry_path = path / entry.name
        if entry.is_dir():
            # A symbolic link may form a cycle, and a virtual environment contains unrelated images.
            if entry_path.resolve() not in ancestors and not (entry_path / "pyvenv.cfg").exists():
                _add_child(directory, scan_directory(entry_path, ancestors))
        elif entry_path.suffix.lower() not in _IMAGE_SUFFIXES:
            directory.other_files.append(entry_path)
        elif not _is_generated_figure(entry_path):
            directory.direct_images.append(entry_path)
    return directory


def _add_child(parent: ImageDirectory, child: ImageDirectory) -> None:
    parent.other_files.extend(child.other_files)
    if not child.images:
        return
    name = normalize_name(child.path.name)
    if name in parent.children:
        raise UsageError(
            f"{parent.path} contains two directories named {child.path.name}, in different Unicode "
            "normalization forms; merge them, or rename one"
        )
    parent.children[name] = child


def _is_generated_figure(path: Path) -> bool:
    with path.open("rb") as file:
        return FIGURE_MARKER.encode() in file.read(_METADATA_BYTES)


def detect_splits(
    root: ImageDirectory, test_root: ImageDirectory | None, directories_are_classes: bool
) -> SplitLayout:
    """Return the layout of `root`, or raise UsageError if it is ambiguous."""
    if test_root:
        return _pair_splits(root, test_root)
    if directories_are_classes:
        return SplitLayout(_require_classes(root), None)
    root = root.skip_wrappers()
    candidates = _require_classes(root)
    if layout := _detect_splits_inside_classes(candidates) or _detect_splits_above_classes(root):
        if any(re.fullmatch(_IMAGES_PATTERN, name.lower()) for name in layout.train):
            names = _format_names(layout.train)
            raise UsageError(f"{root.path} is divided into {names}, and not into classes")
        return layout
    if ambiguity := _describe_ambiguity(candidates):
        raise UsageError(
            f"cannot detect the classes in {root.path}: {ambiguity}. Set --data to the parent of the class "
            f"directories; or, {_CLASSES_HINT}"
        )
    return SplitLayout(candidates, None)


def _find_classes(directory: ImageDirectory) -> DirectoriesByName:
    """Return the subdirectories that could be classes, which is none unless there are at least two."""
    children = directory.skip_wrappers().children
    return children if len(children) > 1 else {}


def _require_classes(directory: ImageDirectory) -> DirectoriesByName:
    if classes := _find_classes(directory):
        return classes
    if directory.children:
        contents = _format_names(directory.children)
    elif directory.images:
        contents = "images, but no subdirectories of images"
    else:
        contents = f"no images ({' '.join(_IMAGE_SUFFIXES)})"
        if directory.other_files:
            contents += f", and other files such as {directory.other_files[0]}"
    raise UsageError(
        f"no dataset in {directory.path.absolute()}; expected IDX files (train-images-idx3-ubyte[.gz] and so "
        f"on) or two or more class directories; found {contents}"
    )


def _pair_splits(train: ImageDirectory, test: ImageDirectory) -> SplitLayout:
    train_classes = _require_classes(train)
    test_classes = _require_classes(test)
    if unmatched := train_classes.keys() ^ test_classes.keys():
        raise UsageError(
            f"the class {min(unmatched)!r} has images in only one of {train.path} and {test.path}"
        )
    return SplitLayout(train_classes, test_classes)


def _detect_splits_inside_classes(classes: DirectoriesByName) -> SplitLayout | None:
    """Detect a layout such as cat/train and cat/test."""
    train_classes, test_classes = {}, {}
    for name, directory in classes.items():
        train_matches = _match_names(directory.children, _TRAIN_PATTERN)
        test_matches = _match_test_names(directory.children)
        # In train/train and test/train, the inner `train` is the name of a class.
        if not _is_unique_pair(train_matches, test_matches) or _find_classes(train_matches[0]):
            return None
        train_classes[name] = train_matches[0]
        test_classes[name] = test_matches[0]
    return SplitLayout(train_classes, test_classes)


def _detect_splits_above_classes(root: ImageDirectory) -> SplitLayout | None:
    """Detect a layout such as train/cat and test/cat."""
    candidates = {name: child for name, child in root.children.items() if _find_classes(child)}
    train_matches = _match_names(candidates, _TRAIN_PATTERN)
    test_matches = _match_test_names(candidates)
    similar = _find_similar_directories(candidates)
    if len(similar) == 2:  # One recognized name suffices, if the larger directory is then the training split.
        smaller, larger = sorted(similar.values(), key=_count_images)
        can_train_on_larger = not _match_names({larger.path.name: larger}, _NON_TRAIN_PATTERN)
        only_train_matches = train_matches == [larger] and not test_matches
        only_test_matches = test_matches == [smaller] and not train_matches
        if can_train_on_larger and (only_train_matches or only_test_matches):
            return _pair_splits(larger, smaller)
    if _is_unique_pair(train_matches, test_matches):
        return _pair_splits(train_matches[0], test_matches[0])
    if similar:
        largest, second_largest, *_ = sorted(similar.values(), key=_count_images, reverse=True)
        raise UsageError(
            f"cannot distinguish splits from classes in {root.path}: {_format_names(similar)} have the same "
            f"subdirectories ({_format_names(_find_classes(largest))}). If they are splits, select two, as "
            f"in --data '{largest.path}' --test-data '{second_largest.path}'; {_CLASSES_HINT}"
        )
    if len(train_matches) == 1 and _match_names(root.children, _NON_TRAIN_PATTERN):
        return SplitLayout(_find_classes(train_matches[0]), None)  # The other splits have no labels.
    return None


def _is_unique_pair(train_matches: list[ImageDirectory], test_matches: list[ImageDirectory]) -> bool:
    return len(train_matches) == len(test_matches) == 1 and train_matches != test_matches


def _count_images(directory: ImageDirectory) -> int:
    return len(directory.images)


def _find_similar_directories(directories: DirectoriesByName) -> DirectoriesByName:
    """Return those with two or more subdirectory names that also occur in other `directories`."""
    child_names = {
        name: {child.lower() for child in _find_classes(directory)} for name, directory in directories.items()
    }
    occurrences = Counter(itertools.chain(*child_names.values()))
    return {
        name: directory
        for name, directory in directories.items()
        if sum(occurrences[child] > 1 for child in child_names[name]) > 1
    }


def _describe_ambiguity(candidates: DirectoriesByName) -> str | None:
    """Return a reason why `candidates` may not be the classes, or None."""
    has_split_names = _match_names(candidates, _TRAIN_PATTERN) and _match_names(
        candidates, _NON_TRAIN_PATTERN
    )
    if has_split_names and len(candidates) <= 4:
        names = _format_names(candidates)
        return f"{names} are named like splits, but the training images are not in class directories"
    total_count = sum(map(_count_images, candidates.values()))
    for name, directory in candidates.items():
        if re.fullmatch(f"({_NON_CLASS_PATTERN})( ?{_NAME_SUFFIX_PATTERN})?", _separate_words(name)):
            return f"{name} is an unlikely class name"
        children = _find_classes(directory)
        if len(children.keys() & candidates.keys()) > 1:
            return f"{name} has subdirectories named like its siblings"
        outside_count = total_count - _count_images(directory)
        if children and outside_count <= statistics.median(map(_count_images, children.values())):
            return f"nearly all images are in the subdirectories of {name} ({_format_names(children)})"
    return None


def _match_test_names(directories: DirectoriesByName) -> list[ImageDirectory]:
    for pattern in _TEST_PATTERNS:
        if matches := _match_names(directories, pattern):
            return matches
    return []


def _match_names(directories: DirectoriesByName, pattern: str) -> list[ImageDirectory]:
    """Match `pattern` against whole names, or failing that against words, so `train` precedes `train_aug`."""
    if matches := [directories[name] for name in directories if re.fullmatch(pattern, name.lower())]:
        return matches
    word_regex = re.compile(rf"\b({pattern}){_NAME_SUFFIX_PATTERN}?\b")
    return [directories[name] for name in directories if word_regex.search(_separate_words(name))]


def _separate_words(name: str) -> str:
    """Convert `SegTrain_2` to `seg train 2`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)).lower()


def _format_names(names: Collection[str]) -> str:
    text = ", ".join(itertools.islice(names, _MAX_LISTED_NAMES))
    return f"{text}, …" if len(names) > _MAX_LISTED_NAMES else text
