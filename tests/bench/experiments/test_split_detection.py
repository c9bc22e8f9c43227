"""Detecting the splits and classes of a directory tree."""

import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.datasets import DataOptions, load_dataset


def summarize_tree(tree, **options):
    """Create `tree` under `root`, load it, and return the dataset's summary.

    Each word of `tree` is a directory of 5 images, or of N in `path=N`. A `*` expands to `cat` and `dog`.
    """
    for entry in tree.split():
        pattern, _, image_count = entry.partition("=")
        for name in {pattern.replace("*", class_name) for class_name in ("cat", "dog")}:
            Path("root", name).mkdir(parents=True, exist_ok=True)
            for index in range(int(image_count or 5)):
                unique_pixels = zlib.crc32(f"{name}{index}".encode()).to_bytes(4)
                Image.frombytes("L", (2, 2), unique_pixels).save(f"root/{name}/{index}.png")
    return load_dataset(DataOptions("root", **options), torch.device("cpu")).summary


@pytest.mark.parametrize(
    "tree",
    [
        "Training/*=4 Validation_Set/*=1",
        "archive/pets/TRAIN/*=4 archive/pets/TEST/*=1",
        "seg_train/seg_train/*=4 seg_test/seg_test/*=1 seg_pred/seg_pred",
        "trainingSet/*=4 testSet/*=1",
        "01_train/*=4 02_val/* 03_test/*=1",
        "train/*=4 train_augmented/* valid/*=1",
        "train/*=4 val/*=1 test/unknown",
        "train/*=4 test/*=1 root/train/* root/test/*",
        "train/*=4 unseen/*=1",
        "apprentissage/*=4 test/*=1",
        "train/*/day=2 train/*/night=2 test/*/day=1",
        "*/train=4 */test=1",
        # These have no labelled test split, so every fifth image is held out.
        "* .=1 empty=0",
        "archive/* .=1",
        "train/* test",
        "train/*/images val/images test/images",
        "cat/persian=2 cat/siamese=3 dog/pug=3 dog/collie=2",
        "cat dog=1 dog/pug=2 dog/collie=2",
    ],
)
def test_classes_and_splits_are_detected(tree):
    assert "2 classes (training + test images): cat 4 + 1, dog 4 + 1\n" in summarize_tree(tree)


@pytest.mark.parametrize(
    "tree", ["bus car train", "valid invalid", "bullet_train test_tube a b c", "train/steam train/diesel car"]
)
def test_class_name_may_match_split_name(tree):
    class_names = {entry.split("/")[0] for entry in tree.split()}
    assert f"{len(class_names)} classes" in summarize_tree(tree.replace("car", "car=10"))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("a/* b/*=1", "a, b have the same subdirectories .cat, dog.*--data 'root/a' --test-data 'root/b'"),
        ("*/day */night", "cat, dog have the same subdirectories .day, night.*--folders-are-classes"),
        ("train/* test_1/* test_2/*", "cannot distinguish splits from classes"),
        ("val/* test/*", "cannot distinguish splits from classes"),
        ("train test1", "named like splits, but the training images are not in class directories"),
        ("train/* test/cat=1 test/bird=1", "'bird' has images in only one"),
        ("* test", "test is an unlikely class name"),
        ("images masks", "images is an unlikely class name"),
        ("train/images train/masks val/images val/masks", "divided into images, masks"),
        ("* copy/*", "copy has subdirectories named like its siblings"),
        ("pets/* docs=2", "nearly all images are in the subdirectories of pets"),
        (".", "found images, but no subdirectories of images"),
    ],
)
def test_ambiguous_layout_error_reports_cause(tree, message):
    with pytest.raises(UsageError, match=message):
        summarize_tree(tree)


def test_options_resolve_ambiguous_layout():
    assert "cat 8 + 2, dog 8 + 2" in summarize_tree("*/day */night", directories_are_classes=True)
    summary = summarize_tree("cat ../other/*=3", test_data=Path("other"))
    assert "cat 15 + 3, dog 10 + 3\nTraining on root, and testing on other" in summary


def test_summary_counts_skipped_images():
    summary = summarize_tree("train/* test=3")
    assert "Testing on every fifth image of each class in root/train" in summary
    assert "Skipped 3 images outside those class directories, such as root/test/0.png" in summary


COMPOSED = "\u00e9lan"  # Sorts after `fox`.
DECOMPOSED = "e\u0301lan"  # Sorts before `fox`.


@pytest.mark.parametrize("train_name", [COMPOSED, DECOMPOSED])
@pytest.mark.parametrize("test_name", [COMPOSED, DECOMPOSED])
def test_class_names_match_in_any_unicode_normalization_form(train_name, test_name):
    summary = summarize_tree(f"train/{train_name}=4 train/fox=3 test/{test_name}=2 test/fox=1")
    assert f"fox 3 + 1, {COMPOSED} 4 + 2" in summary


def test_same_name_in_two_normalization_forms_raises_usage_error():
    with pytest.raises(UsageError, match="different Unicode normalization forms"):
        summarize_tree(f"{COMPOSED} {DECOMPOSED} fox")
