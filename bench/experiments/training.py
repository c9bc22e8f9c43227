"""The training loop. Batches are built on the device, so that a whole step can be one CUDA graph."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triton_pool import wavelet_loss
from triton_pool.bench.experiments.datasets import Dataset
from triton_pool.bench.experiments.models import build_model
from triton_pool.bench.experiments.results import EpochMetrics, TrainingResult
from triton_pool.bench.experiments.settings import Settings
from triton_pool.bench.experiments.user_model import UserModelBuilder, unwrap_logits, wrap_user_errors
from triton_pool.modules import DetPool2d, WaveletPool
from triton_pool.runtime import backend

AUGMENTATIONS = ("none", "crop", "crop-flip")
_CROP_PADDING = 4
_TEST_BATCH_FACTOR = 8  # Without gradients, a larger batch fits in the same memory.
_WARMUP_STEPS = 3
_STEPS_PER_YIELD = 10
_MAX_SNAPSHOTS = 100  # In addition to the one before the first step.


class BatchLoader:
    """Shuffles, augments and normalizes batches on the device.

    The random draws of an epoch are made in advance and the step index is a tensor, so a CUDA graph can
    capture `get_next_batch`. An incomplete last batch is dropped, which gives every step the same shapes.
    """

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.dataset = dataset
        self.augmentation = settings.augment
        self.batch_size = min(settings.batch_size, len(dataset.train.labels))
        self.steps_per_epoch = len(dataset.train.labels) // self.batch_size
        if settings.standardize:
            mean, std = dataset.mean_and_std
        else:
            mean, std = torch.zeros(1), torch.full((1,), 255.0)
        device = dataset.device
        self.mean = mean.to(device)
        self.std = std.to(device)
        self.generator = torch.Generator(device).manual_seed(settings.seed)
        self.step_index = torch.zeros(1, dtype=torch.int64, device=device)
        # One tensor, so that a step reads all its draws with one kernel. The views below name its rows.
        self.draws = torch.zeros(self.steps_per_epoch, 4, self.batch_size, dtype=torch.int64, device=device)
        self.image_indices = self.draws[:, 0]
        self.crop_offsets = self.draws[:, 1:3]  # Top and left.
        self.flip_flags = self.draws[:, 3]

    def start_epoch(self) -> None:
        """Draw the image order, the crops and the flips of an epoch."""
        device = self.dataset.device
        order = torch.randperm(len(self.dataset.train.labels), generator=self.generator, device=device)
        self.image_indices.copy_(order[: self.image_indices.numel()].view(self.image_indices.shape))
        for view, value_count in ((self.crop_offsets, 2 * _CROP_PADDING + 1), (self.flip_flags, 2)):
            view.copy_(torch.randint(value_count, view.shape, generator=self.generator, device=device))
        self.step_index.zero_()

    def get_next_batch(self) -> tuple[Tensor, Tensor]:
        image_indices, crop_tops, crop_lefts, flip_flags = self.draws.index_select(0, self.step_index)[0]
        self.step_index += 1
        images = self.dataset.train.images.index_select(0, image_indices)
        labels = self.dataset.train.labels.index_select(0, image_indices)
        if self.augmentation != "none":
            images = _crop_padded_images(images, crop_tops, crop_lefts)
        if self.augmentation == "crop-flip":
            images = torch.where(flip_flags.view(-1, 1, 1, 1) == 1, images.flip(3), images)
        return self._normalize_images(images), labels

    def iterate_test_images(self, shift_dim: int | None = None) -> Iterator[Tensor]:
        """Yield batches, optionally shifted by one pixel along `shift_dim` with the border replicated."""
        for images in self.dataset.test.images.split(_TEST_BATCH_FACTOR * self.batch_size):
            if shift_dim is not None:
                indices = torch.arange(-1, images.shape[shift_dim] - 1, device=images.device).clamp(min=0)
                images = images.index_select(shift_dim, indices)
            yield self._normalize_images(images)

    def _normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _crop_padded_images(images: Tensor, tops: Tensor, lefts: Tensor) -> Tensor:
    """Pad each image with zeros, and crop it to its original size at the given offsets."""
    padded = F.pad(images, (_CROP_PADDING,) * 4)
    rows = tops.view(-1, 1, 1, 1) + torch.arange(images.shape[2], device=images.device)[:, None]
    columns = lefts.view(-1, 1, 1, 1) + torch.arange(images.shape[3], device=images.device)
    cropped_rows = padded.gather(2, rows.expand(*images.shape[:3], padded.shape[3]))
    return cropped_rows.gather(3, columns.expand_as(images))


class Evaluation(NamedTuple):
    loss: float
    accuracy: float  # In percent.
    predictions: Tensor


class Trainer:
    """A model and its SGD step. All state that changes between steps is in tensors, as CUDA graphs need."""

    def __init__(self, settings: Settings, dataset: Dataset, builder: UserModelBuilder | None = None) -> None:
        self.settings = settings
        self.dataset = dataset
        self.loader = BatchLoader(dataset, settings)
        self.layer_poolings: dict[str, str] = {}  # The converted layers of a user model.
        self.pools: list[nn.Module]
        device = dataset.device
        torch.manual_seed(settings.seed)
        model: nn.Module
        if builder:
            model, _, self.layer_poolings = builder.build_converted(settings)
            self.pools = [layer for layer in model.modules() if isinstance(layer, DetPool2d | WaveletPool)]
        else:
            model, self.pools = build_model(
                settings.model,
                settings.pooling,
                dataset.image_shape,
                dataset.class_count,
                settings.grad_scale,
            )
            # This is a third faster on a CPU. A user model keeps its format, since it may call `view`.
            if device.type == "cpu":
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model = model.to(device)
        self.learning_rate = torch.tensor(settings.lr, device=device)
        self.loss_sum = torch.zeros((), device=device)
        # Only the fused optimizer reads its learning rate from a tensor without synchronizing.
        self.optimizer = torch.optim.SGD(
            model.parameters(),
            lr=self.learning_rate,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def run_step(self) -> None:
        images, labels = self.loader.get_next_batch()
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self._compute_logits(images), labels)
        (loss + wavelet_loss(self.model)).backward()
        self.optimizer.step()
        self.loss_sum += loss.detach()

    def run_warmup(self) -> None:
        """Run a few steps to compile the kernels and allocate the momentum buffers, then undo them."""
        initial_state = copy.deepcopy(self.model.state_dict())
        for _ in range(_WARMUP_STEPS):
            self.loader.step_index.zero_()
            self.run_step()
        self.model.load_state_dict(initial_state)
        for state in self.optimizer.state.values():
            if state.get("momentum_buffer") is not None:
                state["momentum_buffer"].zero_()
        torch.manual_seed(self.settings.seed)  # For dropout.

    def capture_step(self) -> Callable[[], None]:
        """Capture `run_step` as a CUDA graph, and return the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # Capturing on the run's stream gives the graph a cuBLAS workspace that no other run writes to.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self.run_step()
        return graph.replay

    def evaluate_model(self) -> Evaluation:
        logits = self._compute_test_logits()
        labels = self.dataset.test.labels
        predictions = logits.argmax(1)
        loss = F.cross_entropy(logits, labels).item()
        return Evaluation(loss, _compute_percentage(predictions == labels), predictions)

    def measure_shift_consistency(self, predictions: Tensor) -> float:
        """Return the percentage of test `predictions` that a shift by one pixel down, or right, preserves."""
        shifted_predictions = torch.stack([self._compute_test_logits(dim).argmax(1) for dim in (2, 3)])
        return _compute_percentage(shifted_predictions == predictions)

    def copy_pooling_parameters(self) -> dict[str, Tensor]:
        """Return copies under keys such as `filters.1`, where 1 is the first pooling layer."""
        return {
            f"{name}.{layer_number}": parameter.detach().clone()
            for layer_number, pool in enumerate(self.pools, start=1)
            for name, parameter in pool.named_parameters()
            if name in ("filters", "log_weights")
        }

    def _compute_logits(self, images: Tensor) -> Tensor:
        # A CUDA graph must contain the casts of the weights, so they must not come from autocast's cache.
        with torch.autocast(
            self.dataset.device.type, torch.bfloat16, enabled=self.settings.bfloat16, cache_enabled=False
        ):
            return unwrap_logits(self.model(images)).float()

    @torch.no_grad()
    def _compute_test_logits(self, shift_dim: int | None = None) -> Tensor:
        self.model.eval()
        batches = self.loader.iterate_test_images(shift_dim)
        logits = torch.cat([self._compute_logits(images) for images in batches])
        self.model.train()
        return logits


def _compute_percentage(mask: Tensor) -> float:
    return 100 * int(mask.sum()) / mask.numel()


class RunProgress(NamedTuple):
    settings: Settings
    completed_fraction: float


def train_models(
    runs: Sequence[Settings],
    dataset: Dataset,
    use_graphs: bool,
    builder: UserModelBuilder | None = None,
    on_trained: Callable[[Trainer], None] | None = None,
) -> Iterator[RunProgress | TrainingResult]:
    """Interleave `runs`, each on its own CUDA stream, and yield their progress and their results.

    `on_trained` is called for each run that finishes without diverging.
    """
    stream_contexts = {settings: _create_stream_context(dataset.device) for settings in runs}
    active_runs = {
        settings: _train_model(settings, dataset, use_graphs, builder, on_trained) for settings in runs
    }
    while active_runs:
        for settings, run in list(active_runs.items()):
            with stream_contexts[settings]:
                event = next(run)
                if isinstance(event, TrainingResult):
                    # Free its graph now, or the garbage collector may do so while another run is capturing.
                    run.close()
                    del active_runs[settings]
            yield event


def _create_stream_context(device: torch.device) -> contextlib.AbstractContextManager:
    if device.type != "cuda":
        return contextlib.nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


def _train_model(
    settings: Settings,
    dataset: Dataset,
    use_graphs: bool,
    builder: UserModelBuilder | None,
    on_trained: Callable[[Trainer], None] | None,
) -> Generator[RunProgress | TrainingResult, None, None]:
    """Train one model. Yield its progress every few steps, and finally its result."""
    with wrap_user_errors(f"{settings.model} fails in training") if builder else contextlib.nullcontext():
        trainer = Trainer(settings, dataset, builder)
        trainer.run_warmup()
    use_graphs = use_graphs and dataset.device.type == "cuda"
    run_step = trainer.capture_step() if use_graphs else trainer.run_step
    backend_name = "kernels" if backend.uses_kernels(dataset.train.images) else "reference"
    result = TrainingResult(
        settings,
        environment={"backend": backend_name, "cuda_graphs": use_graphs},
        paper=None,
        diverged_in_epoch=None,
        seconds=0,
        epochs=[],
        trace={},
        shift_consistency=None,
    )
    steps_per_epoch = trainer.loader.steps_per_epoch
    total_steps = settings.epochs * steps_per_epoch
    snapshot_interval = math.ceil(total_steps / _MAX_SNAPSHOTS)
    snapshots = {0: trainer.copy_pooling_parameters()}
    previous_learning_rate = None
    start_time = time.perf_counter()
    for epoch in range(settings.epochs):
        trainer.loader.start_epoch()
        trainer.loss_sum.zero_()
        for step in range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch):
            learning_rate = settings.compute_learning_rate(step, steps_per_epoch)
            if learning_rate != previous_learning_rate:
                trainer.learning_rate.fill_(learning_rate)
                previous_learning_rate = learning_rate
            run_step()
            remaining_steps = total_steps - 1 - step
            if remaining_steps % snapshot_interval == 0:
                snapshots[step + 1] = trainer.copy_pooling_parameters()
            if step % _STEPS_PER_YIELD == 0:
                yield RunProgress(settings, step / total_steps)
        evaluation = trainer.evaluate_model()
        train_loss = trainer.loss_sum.item() / steps_per_epoch
        if not math.isfinite(train_loss + evaluation.loss):
            result.diverged_in_epoch = epoch + 1
            break
        result.epochs.append(
            EpochMetrics(train_loss=train_loss, test_loss=evaluation.loss, accuracy=evaluation.accuracy)
        )
    result.seconds = round(time.perf_counter() - start_time, 3)
    result.trace = _build_trace(snapshots, steps_per_epoch)
    if not result.diverged_in_epoch:
        result.shift_consistency = trainer.measure_shift_consistency(evaluation.predictions)
        if on_trained:
            on_trained(trainer)
    yield result


def _build_trace(snapshots: dict[int, dict[str, Tensor]], steps_per_epoch: int) -> dict[str, list]:
    """Convert snapshots, keyed by step, to the history of each parameter up to the last finite snapshot."""
    histories = {
        name: torch.stack([snapshot[name] for snapshot in snapshots.values()]).cpu() for name in snapshots[0]
    }
    if not histories:
        return {}
    all_values = torch.cat([history.flatten(1) for history in histories.values()], 1)
    finite_count = int(all_values.isfinite().all(1).sum())
    trace = {"epoch": [round(step / steps_per_epoch, 4) for step in snapshots][:finite_count]}
    return trace | {name: history[:finite_count].tolist() for name, history in histories.items()}
