"""The training loop, and the batches, built-in models and pooling layers that it uses."""

from dataclasses import replace

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F

from triton_pool import DetPool2d, wavelet_loss, wavelet_pool2d
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.class_directories import RawDataset, RawSplit
from triton_pool.bench.experiments.datasets import create_dataset
from triton_pool.bench.experiments.models import ARCHITECTURES, build_model
from triton_pool.bench.experiments.poolings import LAYER_FACTORIES, create_pooling_layer, normalize_pooling
from triton_pool.bench.experiments.results import TrainingResult
from triton_pool.bench.experiments.settings import DEFAULT_SETTINGS, RECIPES
from triton_pool.bench.experiments.training import BatchLoader, Trainer, train_models
from triton_pool.runtime import backend

SETTINGS = replace(
    DEFAULT_SETTINGS, pooling="scaled_adaptive_wavelet", epochs=2, batch_size=16, momentum=0.6, lr_decay=0.5
)


def make_dataset(images, labels, device="cpu"):
    """Return a dataset that uses the (N, H, W) `images` as both splits."""
    split = RawSplit(images[:, None], labels)
    return create_dataset("samples", RawDataset(split, split), torch.device(device))


@pytest.fixture
def dataset(samples):
    return make_dataset(samples.images, samples.labels)


def collect_losses(runs, dataset, use_graphs=False):
    """Train `runs` concurrently, and return the training and test loss of each epoch of each run."""
    events = train_models(runs, dataset, use_graphs)
    results = {event.settings: event for event in events if isinstance(event, TrainingResult)}
    losses = []
    for settings in runs:
        for metrics in results[settings].epochs:
            losses += [metrics["train_loss"], metrics["test_loss"]]
    return losses


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_pooling_halves_odd_size_rounding_down(name):
    assert LAYER_FACTORIES[name]()(torch.rand(2, 3, 7, 10)).shape == (2, 3, 3, 5)


def test_wavelet_name_is_parsed_with_or_without_layer_prefix():
    assert normalize_pooling("Wavelet:DB2, db2") == "db2"
    x = torch.rand(2, 3, 8, 8)
    for name in ("rbio3.1", "scaled_wavelet:rbio3.1"):
        torch.testing.assert_close(create_pooling_layer(name, grad_scale=1)(x), wavelet_pool2d(x, "rbio3.1"))
    layer = create_pooling_layer("adaptive_wavelet:db2", grad_scale=1)
    assert torch.equal(layer.filters, torch.tensor(pywt.Wavelet("db2").filter_bank))


def test_grad_scale_multiplies_filter_gradient(dataset):
    unscaled = Trainer(replace(SETTINGS, grad_scale=1), dataset)
    scaled = Trainer(replace(SETTINGS, grad_scale=0.1), dataset)
    for trainer in (unscaled, scaled):
        trainer.loader.start_epoch()
        trainer.run_step()
    torch.testing.assert_close(scaled.pools[0].filters.grad, unscaled.pools[0].filters.grad / 10)


def test_2max_equals_determinant_pooling_on_singular_windows():
    x = torch.rand(2, 3, 1, 8).expand(2, 3, 4, 8)
    assert torch.equal(LAYER_FACTORIES["2max"]()(x), DetPool2d()(x))


@pytest.mark.parametrize(
    ("name", "image_shape", "parameter_count"),
    [
        ("lenet5", (1, 28, 28), 61_706),
        ("two-conv", (1, 28, 28), 80_202),
        ("densenet", (3, 32, 32), 769_162),
        ("resnet18", (3, 128, 128), 11_181_642),
        ("resnet18", (3, 32, 32), 11_173_962),
    ],
)
def test_model_has_expected_parameter_count(name, image_shape, parameter_count):
    model, _ = build_model(name, "max", image_shape, class_count=10)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model_accepts_min_image_size_and_rejects_smaller(name):
    architecture = ARCHITECTURES[name]
    size = architecture.min_image_size
    batch_size = architecture.min_batch_size
    model, pools = build_model(name, "scaled_wavelet", (3, size, size), class_count=7)
    assert model(torch.rand(batch_size, 3, size, size)).shape == (batch_size, 7)
    assert len(pools) == architecture.pool_count
    with pytest.raises(UsageError, match=f"{size}×{size} or more"):
        build_model(name, "max", (3, size - 1, size), class_count=7)


def test_mixture_is_applied_in_order_and_preserves_other_initial_weights(dataset):
    uniform = Trainer(replace(SETTINGS, pooling="max"), dataset)
    mixed = Trainer(replace(SETTINGS, pooling="det,adaptive_wavelet"), dataset)
    assert [type(pool).__name__ for pool in mixed.pools] == ["DetPool2d", "AdaptiveWaveletPool2d"]
    assert torch.equal(uniform.model[-1].weight, mixed.model[-1].weight)


@pytest.mark.parametrize(
    ("recipe", "steps", "expected"),
    [
        ("wavelet-mnist", [0, 9, 10], [0.12, 0.12, 0.114]),
        ("wavelet-cifar-alexnet", [1499, 1500, 2499, 2500], [0.06, 0.006, 0.006, 0.0006]),
    ],
)
def test_learning_rate_schedule_matches_paper(recipe, steps, expected):
    (sweep,) = RECIPES[recipe]
    actual = [sweep.settings.compute_learning_rate(step, steps_per_epoch=10) for step in steps]
    assert actual == pytest.approx(expected)


def test_epoch_yields_each_image_once_with_its_label(dataset):
    loader = BatchLoader(dataset, replace(SETTINGS, standardize=False))
    labels_by_image = {
        tuple(image.flatten().tolist()): label for image, label in zip(*dataset.train, strict=True)
    }
    loader.start_epoch()
    for _ in range(loader.steps_per_epoch):
        for image, label in zip(*loader.get_next_batch(), strict=True):
            assert labels_by_image.pop(tuple((image * 255).round().flatten().tolist())) == label
    assert not labels_by_image


def test_augmentation_applies_padded_crop_and_horizontal_flip(dataset):
    loader = BatchLoader(dataset, replace(SETTINGS, standardize=False, augment="crop-flip"))
    loader.start_epoch()
    images, _ = loader.get_next_batch()
    for image, (index, top, left, is_flipped) in zip(images, loader.draws[0].T, strict=True):
        expected = F.pad(dataset.train.images[index], (4,) * 4)[:, top : top + 16, left : left + 16] / 255
        assert torch.equal(image, expected.flip(2) if is_flipped else expected)
    assert loader.crop_offsets.unique().numel() == 9
    assert loader.flip_flags.unique().numel() == 2


def test_standardized_inputs_have_zero_mean_and_unit_std(dataset):
    std, mean = torch.std_mean(next(BatchLoader(dataset, SETTINGS).iterate_test_images()))
    assert (mean.item(), std.item()) == pytest.approx((0, 1), abs=1e-3)


def test_training_matches_plain_pytorch_loop(dataset):
    """This shows that the warm-up is undone, and that the schedule and the wavelet loss are applied."""
    trainer = Trainer(SETTINGS, dataset)
    optimizer = torch.optim.SGD(trainer.model.parameters(), SETTINGS.lr, momentum=0.6)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    expected = []
    for _ in range(2):
        trainer.loader.start_epoch()
        loss_sum = 0
        for _ in range(5):
            images, labels = trainer.loader.get_next_batch()
            loss = F.cross_entropy(trainer.model(images), labels)
            optimizer.zero_grad()
            (loss + wavelet_loss(trainer.model)).backward()
            optimizer.step()
            loss_sum += loss.item()
        scheduler.step()
        expected += [loss_sum / 5, trainer.evaluate_model().loss]
    assert collect_losses([SETTINGS], dataset) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("bfloat16", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_autocast_changes_pooling_output_dtype_but_not_gradient_dtype(dataset, bfloat16, dtype):
    trainer = Trainer(replace(SETTINGS, bfloat16=bfloat16), dataset)
    output_dtypes = []
    trainer.pools[0].register_forward_hook(lambda pool, inputs, output: output_dtypes.append(output.dtype))
    trainer.run_step()
    trainer.evaluate_model()
    assert output_dtypes == [dtype, dtype]
    assert {parameter.grad.dtype for parameter in trainer.model.parameters()} == {torch.float32}


def test_warmup_restores_batch_norm_statistics(dataset):
    trainer = Trainer(replace(DEFAULT_SETTINGS, model="densenet", batch_size=2), dataset)
    trainer.run_warmup()
    assert not any(
        tensor.any() for name, tensor in trainer.model.named_buffers() if "running_var" not in name
    )


def test_shift_consistency_compares_predictions_instead_of_labels():
    """The model reads pixel (5, 5). Three images keep it bright when shifted down, and two when right."""
    images = np.zeros((4, 16, 16), np.uint8)
    images[:, 5, 5] = 255
    images[:3, 4, 5] = 255
    images[:2, 5, 4] = 255
    dataset = make_dataset(images, np.array([0, 0, 0, 1]))
    trainer = Trainer(replace(DEFAULT_SETTINGS, standardize=False), dataset)
    trainer.model.forward = lambda x: torch.stack([1 - x[:, 0, 5, 5], x[:, 0, 5, 5]], 1)
    evaluation = trainer.evaluate_model()
    assert evaluation.accuracy == 25
    assert trainer.measure_shift_consistency(evaluation.predictions) == 100 * (3 + 2) / 8


def test_concurrent_runs_match_sequential_runs(dataset):
    runs = [SETTINGS, replace(SETTINGS, seed=1)]
    assert collect_losses(runs, dataset) == collect_losses(runs[:1], dataset) + collect_losses(
        runs[1:], dataset
    )


@pytest.mark.skipif(not torch.cuda.is_available() or backend.INTERPRETED, reason="needs a GPU")
def test_cuda_graphs_match_eager_training(samples):
    dataset = make_dataset(samples.images, samples.labels, "cuda")
    runs = [replace(SETTINGS, pooling=name, augment="crop-flip") for name in ("det", SETTINGS.pooling)]
    runs.append(replace(SETTINGS, bfloat16=True))
    with backend.use_backend("kernels"):
        actual = collect_losses(runs, dataset, use_graphs=True)
        assert actual == pytest.approx(collect_losses(runs, dataset), rel=1e-3)
