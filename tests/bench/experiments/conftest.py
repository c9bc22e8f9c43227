import gzip

import numpy as np
import pytest
from PIL import Image

from triton_pool.bench import cli
from triton_pool.bench.experiments.class_directories import RawSplit
from triton_pool.runtime import backend


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _reference_backend():
    """The kernels have their own tests, and are slow in the interpreter."""
    with backend.use_backend("reference"):
        yield


@pytest.fixture
def run_cli(capsys):
    """A function that runs `triton-pool`, checks its exit status, and returns its stdout and stderr."""

    def run_command(command_line, expected_status=0):
        status = cli.main(command_line.split())
        output = "".join(capsys.readouterr())
        assert status == expected_status, output
        return output

    return run_command


@pytest.fixture
def samples():
    """80 noisy 16×16 images, without a channel dimension. Class 0 has a bright top, and 1 a bright bottom."""
    labels = np.arange(80, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 100, (80, 16, 16), np.uint8)
    images[labels == 0, :8] += 150
    images[labels == 1, 8:] += 150
    return RawSplit(images, labels)


@pytest.fixture
def idx_directory(tmp_path, samples):
    """`digits`, with the first 60 samples as the training split and the others as the test split."""
    directory = tmp_path / "digits"
    directory.mkdir()
    for split, indices in (("train", slice(0, 60)), ("t10k", slice(60, None))):
        for kind, array in (("images", samples.images[indices]), ("labels", samples.labels[indices])):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            path = directory / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    return directory


@pytest.fixture
def image_directory(tmp_path, samples):
    """`photos`, with the samples as PNG files in the class directories `a` and `b`."""
    for index, (image, label) in enumerate(zip(samples.images, samples.labels, strict=True)):
        path = tmp_path / "photos" / "ab"[label] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return tmp_path / "photos"
