"""Loading IDX files, class directories and torchvision datasets."""

import gzip
import shutil
import types

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments import class_directories
from triton_pool.bench.experiments.datasets import NAMED_DATASETS, DataOptions, load_dataset


def load_on_cpu(data, **options):
    return load_dataset(DataOptions(str(data), **options), torch.device("cpu"))


def test_idx_files_load_pixels_and_labels(idx_directory, samples):
    dataset = load_on_cpu(idx_directory)
    assert (dataset.name, dataset.class_count, len(dataset.test.labels)) == ("digits", 2, 20)
    assert np.array_equal(torch.cat([dataset.train.images, dataset.test.images])[:, 0], samples.images)
    assert np.array_equal(dataset.train.labels, samples.labels[:60])


@pytest.mark.parametrize("keep_compressed", [True, False])
def test_uncompressed_idx_files_have_same_checksum(idx_directory, keep_compressed):
    expected = load_on_cpu(idx_directory).checksum
    for path in list(idx_directory.iterdir()):
        name = path.stem if keep_compressed else path.stem.replace("-idx", ".idx")
        (idx_directory / name).write_bytes(gzip.decompress(path.read_bytes()))
        (idx_directory / f"._{path.name}").write_bytes(b"resource fork")
        if not keep_compressed:
            path.unlink()
    assert load_on_cpu(idx_directory).checksum == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "expected one .*train.*labels.* found none"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "cannot read .*train-labels"),
        (lambda path: path.write_bytes(gzip.compress(b"<html>404</html>")), "lacks the IDX header"),
        (lambda path: shutil.copy(path, path.with_name(f"other-{path.name}")), "found other-train"),
        (
            lambda path: shutil.copy(str(path).replace("train-l", "t10k-l"), path),
            "60 train images and 20 labels",
        ),
    ],
)
def test_invalid_idx_file_raises_usage_error(idx_directory, corrupt, message):
    corrupt(idx_directory / "train-labels-idx1-ubyte.gz")
    with pytest.raises(UsageError, match=message):
        load_on_cpu(idx_directory)


def test_idx_files_are_found_in_one_subdirectory(idx_directory, tmp_path):
    assert load_on_cpu(tmp_path).checksum == load_on_cpu(idx_directory).checksum
    shutil.copytree(idx_directory, tmp_path / "fashion")
    with pytest.raises(UsageError, match=r"both .*digits and .*fashion contain IDX files"):
        load_on_cpu(tmp_path)


def test_checksum_of_8_bit_images_matches_first_release(image_directory):
    assert load_on_cpu(image_directory).checksum == "c5032604"


def test_16_bit_images_keep_precision_when_mixed_with_8_bit_images(image_directory, samples):
    for path in image_directory.rglob("*.png"):
        Image.fromarray(samples.images[int(path.stem)].astype(np.uint16)).save(path)
    dataset_16_bit = load_on_cpu(image_directory)
    assert np.array_equal((dataset_16_bit.test.images[:8, 0] * 257).round(), samples.images[::10])
    std, mean = map(float, torch.std_mean(dataset_16_bit.train.images))
    assert [value.item() for value in dataset_16_bit.mean_and_std] == pytest.approx([mean, std], rel=1e-3)
    Image.fromarray(samples.images[0]).save(image_directory / "a/00.png")
    mixed_dataset = load_on_cpu(image_directory)
    assert np.array_equal(mixed_dataset.test.images[0, 0], samples.images[0])
    assert torch.equal(mixed_dataset.train.images, dataset_16_bit.train.images)
    assert "16×16 pixels, 1 channel, 8 and 16 bits" in mixed_dataset.summary
    scaled_images = load_on_cpu(image_directory, size=8).train.images
    assert scaled_images.mean().item() == pytest.approx(mean, rel=0.02)


def test_every_fifth_image_of_each_class_is_held_out(image_directory, samples):
    dataset = load_on_cpu(image_directory)
    assert dataset.train.labels.bincount().tolist() == [32, 32]
    assert np.array_equal(dataset.test.images[:8, 0], samples.images[::10])
    train_images = {image.numpy().tobytes() for image in dataset.train.images}
    test_images = {image.numpy().tobytes() for image in dataset.test.images}
    assert train_images.isdisjoint(test_images)


def test_ignored_files_and_parallel_decoding_preserve_checksum(image_directory, monkeypatch):
    expected = load_on_cpu(image_directory).checksum
    for name in (
        ".DS_Store",
        "a/._00.png",
        "a/Thumbs.db",
        "b/notes.txt",
        "__MACOSX/a/x.png",
        "a/.cache/y.png",
        "a/@eaDir/00.png/thumbnail.jpg",
        "env/pyvenv.cfg",
        "env/lib/logo.png",
    ):
        (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (image_directory / name).write_bytes(b"junk")
    (image_directory / "a/02.png").rename(image_directory / "a/02.PNG")
    (image_directory / "a/loop").symlink_to(image_directory)
    monkeypatch.setattr(class_directories, "_FILES_PER_TASK", 40)
    dataset = load_on_cpu(image_directory)
    assert dataset.checksum == expected
    assert "Skipped 1 files that are not supported images: 1 .txt" in dataset.summary


def test_train_and_validation_directories_define_splits(image_directory, tmp_path):
    for name in ("Train", "val"):
        shutil.copytree(image_directory, tmp_path / "split" / name)
    dataset = load_on_cpu(tmp_path / "split")
    assert len(dataset.train.labels) == len(dataset.test.labels) == 80
    assert "80 of the test images are also training images" in dataset.summary
    (tmp_path / "split/val/b").rename(tmp_path / "split/val/c")
    with pytest.raises(UsageError, match="class 'b' has images in only one of"):
        load_on_cpu(tmp_path / "split")


def test_mixed_images_require_size_and_convert_to_rgb(image_directory):
    Image.new("RGB", (40, 30), (255, 0, 0)).save(image_directory / "a/00.png")
    with pytest.raises(UsageError, match=r"00\.png and .* differ in size; pass --size"):
        load_on_cpu(image_directory)
    dataset = load_on_cpu(image_directory, size=12)
    assert dataset.train.images.shape[1:] == (3, 12, 12)
    assert dataset.test.images[0].flatten(1).unique(dim=1).tolist() == [[255], [0], [0]]


def add_heic_class(directory):
    (directory / "c").mkdir()
    (directory / "c/0.HEIC").touch()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "b/01.png").write_bytes(b"\x89PNG"),
            r"cannot read the image .*01\.png",
        ),
        (add_heic_class, "c has only .HEIC images"),
        (
            lambda directory: shutil.rmtree(directory / "b"),
            "expected IDX files .* found images, but no subdirectories of images$",
        ),
        (lambda directory: shutil.rmtree(directory), "photos is neither a directory nor one of mnist"),
        (
            lambda directory: Image.new("L", (900, 600)).save(directory / "a/00.png"),
            "exceeds 512 pixels in height or width",
        ),
    ],
)
def test_invalid_class_directory_raises_usage_error(image_directory, corrupt, message):
    corrupt(image_directory)
    with pytest.raises(UsageError, match=message):
        load_on_cpu(image_directory)


@pytest.mark.parametrize("name", NAMED_DATASETS)
def test_missing_dataset_error_reports_search_path(name, tmp_path):
    with pytest.raises(UsageError, match=f"cannot load {name} from {tmp_path}.*--download"):
        load_on_cpu(name, data_root=tmp_path)


def test_named_dataset_matches_same_files_loaded_by_path(idx_directory, image_directory, tmp_path):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for path in idx_directory.iterdir():
        (tmp_path / "MNIST/raw" / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    shutil.copytree(image_directory, tmp_path / "eurosat/2750")
    assert load_on_cpu("mnist", data_root=tmp_path).checksum == load_on_cpu(idx_directory).checksum
    assert load_on_cpu("eurosat", data_root=tmp_path).checksum == load_on_cpu(image_directory).checksum


def test_cifar_and_svhn_load_as_channels_first(monkeypatch, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 5), np.uint8)
    cifar = types.SimpleNamespace(data=pixels.transpose(0, 2, 3, 1), targets=[0, 1])
    svhn = types.SimpleNamespace(data=pixels, labels=np.array([0, 1]))
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", lambda root, download, train: cifar)
    monkeypatch.setattr(torchvision.datasets, "SVHN", lambda root, download, split: svhn)
    for name in ("cifar10", "svhn"):
        assert np.array_equal(load_on_cpu(name, data_root=tmp_path).train.images, pixels)
