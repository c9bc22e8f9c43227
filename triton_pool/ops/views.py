"""Views of sequences, volumes and stacked bands in the shapes that the kernels take. Nothing is copied.

The last axis usually stays the columns. Another downsampled axis becomes the rows, and any third the depth.
"""

import math
from collections.abc import Sequence
from typing import Any

from triton_pool.core.geometry import SubbandGeometry
from triton_pool.ops.dwt import LevelArgs, LevelOptions
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.tiles import SMALL_SIDE

# For each axis of a view, the dimensions of the tensor that it merges. An empty group adds an axis of size 1.
_DimGroups = list[list[int]]
_SINGLE_ROW: _DimGroups = [[0], [1], [], [2]]

# A sequence has no rows. Its batch or its channels serve as rows, so that a thread's setup is shared, if
# there are this many of them, and if one such row still has enough elements to keep some programs busy.
_MIN_ROWS = 4
_MIN_ROW_ELEMENTS = 8192
# With this many contiguous channels and enough threads, a loop along the sequence itself loads nothing twice.
_MIN_CHANNELS = 32
_MIN_SEQUENCES = 512


def view_as_2d(args: LevelArgs) -> LevelArgs:
    """Return the level on 4-D or 5-D views whose downsampled axes are the rows, the columns or both."""
    geometry, signal = args.options.geometry, args.signal
    if len(geometry.size) == 2:
        return args
    tensors = filter(None, (args.signal_in, args.signal_out, *args.bands_in, *args.bands_out))
    if len(geometry.size) == 1:
        groups = _group_sequence_dims(signal.shape, args.options.channels_last)
    elif 2 not in geometry.dims:
        groups = [[0], [1], [2], [3], [4]]
    elif geometry.dims == (2,) and all(map(_has_dense_rows, tensors)):
        groups = [[0], [1], [2], [3, 4]]
    else:
        groups = [[0], [1], [3], [2], [4]]

    def make_view(tensor: Any) -> Any:
        return tensor and _regroup_dims(tensor, groups)

    def get_plane_size(size: Sequence[int]) -> tuple[int, ...]:
        return _regroup_shape((*signal.shape[:2], *size), groups)[-2:]

    geometry = SubbandGeometry(
        tuple([3 if dim in groups[-1] else 2 for dim in geometry.dims]),
        geometry.mode,
        geometry.pad_left,
        get_plane_size(geometry.size),
        get_plane_size(geometry.band_size),
    )
    return args._replace(
        options=args.options._replace(geometry=geometry),
        signal_in=make_view(args.signal_in),
        signal_out=make_view(args.signal_out),
        bands_in=[*map(make_view, args.bands_in)],
        bands_out=[*map(make_view, args.bands_out)],
    )


def view_sequences_as_rows(tensors: dict[str, TensorMeta]) -> dict[str, TensorMeta]:
    """View each (N, C, L) among `tensors` as (N, C, 1, L). Filters and weights have fewer dimensions."""
    return {
        name: _regroup_dims(tensor, _SINGLE_ROW) if len(tensor.shape) == 3 else tensor
        for name, tensor in tensors.items()
    }


def _group_sequence_dims(shape: Sequence[int], channels_last: bool) -> _DimGroups:
    batch, channels, length = shape
    if channels_last and channels >= _MIN_CHANNELS and batch * channels >= _MIN_SEQUENCES:
        # A large batch becomes the columns, so that the overhead of a loop iteration is shared.
        return [[], [1], [2], [0]] if batch >= SMALL_SIDE else [[0], [1], [2], []]
    if batch >= _MIN_ROWS and channels * length >= _MIN_ROW_ELEMENTS:
        return [[], [1], [0], [2]]
    if channels >= _MIN_ROWS and batch * length >= _MIN_ROW_ELEMENTS and not channels_last:
        return [[0], [], [1], [2]]
    return _SINGLE_ROW


def _has_dense_rows(tensor: TensorMeta) -> bool:
    """Whether its last two dimensions can be merged."""
    return tensor.strides[-2] == tensor.shape[-1] * tensor.strides[-1]


def _regroup_dims(tensor: TensorMeta, groups: _DimGroups) -> TensorMeta:
    strides = tuple([tensor.strides[dims[-1]] if dims else 0 for dims in groups])
    return tensor.as_strided(_regroup_shape(tensor.shape, groups), strides)


def _regroup_shape(shape: Sequence[int], groups: _DimGroups) -> tuple[int, ...]:
    return tuple([math.prod(shape[dim] for dim in dims) for dims in groups])


def split_bands(options: LevelOptions, bands: list[TensorMeta]) -> list[TensorMeta]:
    """If `bands` is one tensor with all bands on its channels, return a view for each band."""
    count = options.bands_per_tensor
    if count == 1 or not bands:
        return bands
    (stack,) = bands
    batch, stacked_channels, *size = stack.shape
    batch_stride, channel_stride, *spatial_strides = stack.strides
    channels = stacked_channels // count
    band_step, channel_step = (channels, 1) if options.band_format == "blocked" else (1, count)
    shape = (batch, channels, *size)
    strides = (batch_stride, channel_step * channel_stride, *spatial_strides)
    return [stack.as_strided(shape, strides, band * band_step * channel_stride) for band in range(count)]
