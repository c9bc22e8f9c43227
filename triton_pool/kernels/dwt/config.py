"""Host code that the DWT planners share: a level's compile-time configuration, its tile and its grid."""

import functools
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from triton_pool.core.geometry import Dims, Size, SubbandGeometry, double_size, get_compute_dtype, halve_size
from triton_pool.kernels.common.indexing import (
    VECTOR_BYTES,
    IndexMap,
    RowBlocks,
    TensorLayout,
    analyze_strides,
    compute_row_block_grid,
    make_layout,
    select_tile,
    underfills_sectors,
)
from triton_pool.ops.dwt import LevelArgs, LevelOptions, Scaling, has_fused_3d_param_grad
from triton_pool.ops.views import split_bands, view_as_2d
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import RELU_MASK, TensorMeta, TensorSpec
from triton_pool.runtime.tiles import KernelConstants, Tile, TileConfig, TileKey

# Compile-time configuration


@dataclass(frozen=True, eq=False)
class AxisConfig(KernelConstants):
    """The filters along one axis. An axis that isn't downsampled has the defaults: the one filter (1,)."""

    taps: int = 1
    pad_left: int = 0
    step: int = 1
    filter_count: int = 1
    overlap: int = 0  # Each sample is in the windows of this many coefficients, plus one.


@dataclass(frozen=True, eq=False)
class FilterConfig(KernelConstants):
    taps: int
    pad_left: int
    count: int  # 1 for the low-pass filter alone, or 2.
    is_synthesis: bool  # Whether they are the `rec` filters.
    height: AxisConfig
    width: AxisConfig


# How threads see the bands. In channels_last, each pixel of a tensor of stacked bands holds all of them, and
# stores fill their sectors only if they write them together.
#   "separate": each band is a tensor, or a view of the stack.
#   "channels": interleaved bands are one tensor, in which a thread has every band of its channels.
#   "columns": blocked bands of few channels are stored as one tensor, with a column for each band of a pixel.
BandPacking = Literal["separate", "channels", "columns"]


@dataclass(frozen=True, eq=False)
class BandConfig(KernelConstants):
    count: int
    order: tuple[int, ...]  # See `_get_band_order`.
    packing: BandPacking
    mode: str  # How upsampling pads the bands.


@dataclass(frozen=True, eq=False)
class PaddingGradConfig(KernelConstants):
    """How upsampling adds the gradient of the padding to the samples that it copies; see `padding_grad`."""

    mode: str = "zero"  # The padding mode. "zero" has no gradient.
    multi_period: bool = False  # Whether a sample may have several copies on one side.
    # "in_pair": the only copy is next to its source, in the same pair of rows or columns.
    # "in_registers": the first and the last thread of a row upsample the padding too.
    # "reload": threads load the coefficients at the boundary again.
    row_method: Literal["none", "in_pair", "reload"] = "none"
    col_method: Literal["none", "in_pair", "in_registers", "reload"] = "none"
    has_long_rows: bool = False  # So few programs touch the end of a row that the others skip that work.
    # For "in_registers": the padding's width on each side, and 1 if the row's length is odd.
    left_cols: int = 0
    right_cols: int = 0
    odd_width: int = 0
    # For "reload" of columns: the coefficients on the wider side, and how many sides one thread may need.
    edge_cols: int = 0
    edge_count: int = 0


@dataclass(frozen=True, eq=False)
class DwtConfig(KernelConstants):
    filters: FilterConfig
    bands: BandConfig
    padding_grad: PaddingGradConfig
    mode: str  # How downsampling pads the signal.
    relu: bool
    is_3d: bool  # Whether the depth is downsampled too.


@dataclass(frozen=True, eq=False)
class ParamConfig(KernelConstants):
    """How the bands are scaled (see `Scaling`), and which partial sums give the parameters' gradients.

    A band's scale is its weight times the gain. The partial sums have `tap_rows` rows for the taps, then
    `scale_rows` for the scales, and then `gain_rows` for the logarithm of a gain that depends on the taps.
    """

    taps: int
    norm: str
    log_weights: bool
    axis_count: int
    weight_indices: tuple[int, ...]  # Empty if there are no weights.
    scale_count: int  # The number of bands, or 0 if every scale is 1.
    first_tap: int  # The tap of the first row, as an index into the flattened (4, taps) filter bank.
    tap_rows: int
    scale_rows: int
    gain_rows: int
    scale_grad_count: int  # How many gradients of scales the scale and gain rows are computed from.

    @property
    def needs_grad(self) -> bool:
        return self.tap_rows + self.scale_rows > 0


class PaddingModes(NamedTuple):
    """The padding modes of one launch, with the periods that the mode "padded_periodic" needs."""

    mode: str
    periods: Size = (0, 0)
    band_mode: str = "zero"
    band_periods: Size = (0, 0)
    grad_mode: str = "zero"


def resolve_padding(
    geometry: SubbandGeometry, taps: int, is_synthesis: bool, is_upsampling: bool
) -> PaddingModes:
    """Synthesis is the same in every mode but periodization."""
    dims, mode, _, size, band_size = geometry
    stays_in_bounds = taps == 2 and all(2 * band_size[dim - 2] <= size[dim - 2] for dim in dims)
    if mode == "zero" or stays_in_bounds or (is_synthesis and (taps == 2 or mode != "periodization")):
        return PaddingModes("zero")
    if is_synthesis:
        periods = double_size(band_size, dims)
        return PaddingModes(_select_periodic_mode(size, periods), periods, "periodic", band_size)
    if not is_upsampling:
        return PaddingModes(mode)
    if mode != "periodization":
        return PaddingModes(mode, grad_mode=mode)
    # Reading the bands as periodic leaves only the repeated last sample of an odd axis.
    band_periods = halve_size(size, dims, 1)
    grad_mode = "constant" if any(size[dim - 2] % 2 for dim in dims) else "zero"
    return PaddingModes(mode, (0, 0), _select_periodic_mode(band_size, band_periods), band_periods, grad_mode)


def _select_periodic_mode(size: Size, periods: Size) -> str:
    """Without zeros to pad with, loads need no masks."""
    return "periodic" if size == periods else "padded_periodic"


def get_max_padding(mode: str, filters: FilterConfig, of_bands: bool = False) -> tuple[int, int]:
    """Return the `max_padding` of `make_layout`, for the signal or the bands."""
    if mode in ("zero", "constant"):
        return 0, 0
    step = 2 if of_bands else 1
    return filters.height.taps // step, filters.width.taps // step


def get_window_stop(axis: AxisConfig, coefficient_count: int) -> int:
    """Return the index of the first sample after the last window."""
    return axis.step * (coefficient_count - 1) + axis.taps - axis.pad_left


def make_dwt_config(
    options: LevelOptions,
    taps: int,
    is_synthesis: bool,
    padding: PaddingModes,
    packing: BandPacking = "separate",
) -> DwtConfig:
    dims = options.geometry.dims
    filters = _make_filter_config(dims, taps, options.geometry.pad_left, options.filter_count, is_synthesis)
    order = _get_band_order(dims, filters.count)
    return DwtConfig.intern(
        filters=filters,
        bands=BandConfig.intern(count=len(order), order=order, packing=packing, mode=padding.band_mode),
        padding_grad=PaddingGradConfig.intern(),
        mode=padding.mode,
        relu=options.relu,
        is_3d=len(dims) == 3,
    )


@functools.cache
def _make_filter_config(dims: Dims, taps: int, pad_left: int, count: int, is_synthesis: bool) -> FilterConfig:
    downsampled = AxisConfig.intern(
        taps=taps, pad_left=pad_left, step=2, filter_count=count, overlap=taps // 2 - 1
    )
    height, width = [downsampled if dim in dims else AxisConfig.intern() for dim in (2, 3)]
    return FilterConfig.intern(
        taps=taps, pad_left=pad_left, count=count, is_synthesis=is_synthesis, height=height, width=width
    )


@functools.cache
def _get_band_order(dims: Dims, filter_count: int) -> tuple[int, ...]:
    """Return, for each band of the kernels, its index among the operator's bands. It is its own inverse.

    The kernels number a band 4 · depth filter + 2 · width filter + height filter. The operators give the
    lowest bit to the last of `dims`.
    """
    count = filter_count ** len(dims)
    width_is_last = dims in ((2, 3), (2, 3, 4))
    return (0, 2, 1, 3, 4, 6, 5, 7)[:count] if width_is_last else tuple(range(count))


def make_param_config(
    scaling: Scaling,
    band_count: int,
    filter_rows: range,
    tensors: dict[str, TensorMeta],
    always_scale: bool = False,
) -> ParamConfig:
    """`filter_rows` are the rows of the filter bank that the kernel applies."""
    taps = tensors["filters"].shape[1]
    has_weights = "weights" in tensors
    grad_rows = filter_rows if "grad_filters" in tensors else range(0)
    scale_count = band_count if always_scale or has_weights or scaling.norm != "none" else 0
    scale_rows = scale_count if "grad_weights" in tensors else 0
    gain_rows = 1 if grad_rows and scaling.norm == "energy" else 0
    return ParamConfig.intern(
        taps=taps,
        norm=scaling.norm,
        log_weights=scaling.log_weights,
        axis_count=scaling.axis_count,
        weight_indices=scaling.weight_indices if has_weights else (),
        scale_count=scale_count,
        first_tap=grad_rows.start * taps,
        tap_rows=len(grad_rows) * taps,
        scale_rows=scale_rows,
        gain_rows=gain_rows,
        scale_grad_count=scale_count if scale_rows or gain_rows else 0,
    )


def make_level_param_config(args: LevelArgs) -> ParamConfig:
    options = args.options
    first_row = 2 if args.is_synthesis else 0
    filter_rows = range(first_row, first_row + options.filter_count)
    return make_param_config(options.scaling, options.band_count, filter_rows, args.tensors)


def make_partials(params: ParamConfig, program_count: int, like: TensorMeta) -> TensorMeta | None:
    """Return the scratch space for the partial sums, with a column for each program, if there are any."""
    if not params.needs_grad:
        return None
    shape = params.tap_rows + params.scale_rows + params.gain_rows, program_count
    return TensorMeta.from_spec(
        TensorSpec(shape, get_compute_dtype(like.dtype)), like.device, is_feature_map=False
    )


# The fused kernels


class FusedLevel(NamedTuple):
    """What the planners of `downsample` and `upsample` have in common."""

    args: LevelArgs  # With views that the kernels take.
    padding: PaddingModes
    dwt: DwtConfig
    params: ParamConfig
    tile: Tile
    grid_shape: tuple[int, ...]  # What the threads cover, in coefficients.
    index_map: IndexMap
    row_blocks: RowBlocks
    program_count: int


def prepare_fused_level(args: LevelArgs) -> FusedLevel:
    packing: BandPacking = "separate"
    if args.options.bands_per_tensor > 1:
        args, packing = _pack_bands(args)
    is_3d = len(args.options.geometry.dims) == 3
    if not is_3d and len(args.options.geometry.size) != 2:
        args = view_as_2d(args)
    options = args.options
    params = make_level_param_config(args)
    if is_3d and params.needs_grad and not has_fused_3d_param_grad(options, params.taps):
        raise ValueError(
            "the fused 3-D kernels have no gradients for filters or weights "
            f"with taps={params.taps} and band_format={options.band_format!r}"
        )
    padding = resolve_padding(options.geometry, params.taps, args.is_synthesis, args.signal_out is not None)
    dwt = make_dwt_config(options, params.taps, args.is_synthesis, padding, packing)
    if params.weight_indices:
        params = params.replace(
            weight_indices=tuple([params.weight_indices[band] for band in dwt.bands.order])
        )

    grid_shape = _get_grid_shape(args, dwt, params)
    prologue_steps = dwt.filters.height.overlap
    tile = _select_fused_tile(args, dwt, params)
    if grid_shape[-2] + prologue_steps == 1:  # The loop has no second iteration.
        tile = tile.replace(prefetch=0)
    register_pressure = 3 if is_3d else 1
    if params.taps >= 8:
        register_pressure = 4
    tensors = (
        args.signal_in,
        args.signal_out,
        *_deduplicate_bands(args.bands_in),
        *_deduplicate_bands(args.bands_out),
    )
    grid = compute_row_block_grid(tile, grid_shape, tensors, prologue_steps, register_pressure)
    return FusedLevel(args, padding, dwt, params, tile, grid_shape, *grid)


def _pack_bands(args: LevelArgs) -> tuple[LevelArgs, BandPacking]:
    """Select how threads see a tensor of stacked bands, and return the views for that."""
    options = args.options
    if options.channels_last and options.band_format == "interleaved":
        return args, "channels"
    bands_in = split_bands(options, args.bands_in)
    if options.channels_last and args.bands_out:
        (stack,) = args.bands_out
        batch, stacked_channels, *size, width = stack.shape
        channels = stacked_channels // options.band_count
        if underfills_sectors(channels * stack.dtype.itemsize):
            spec = TensorSpec(
                (batch, channels, *size, options.band_count * width), stack.dtype, channels_last=True
            )
            view = stack.as_strided(spec.shape, spec.compute_strides())
            return args._replace(bands_in=bands_in, bands_out=[view]), "columns"
    return args._replace(bands_in=bands_in, bands_out=split_bands(options, args.bands_out)), "separate"


def _get_grid_shape(args: LevelArgs, dwt: DwtConfig, params: ParamConfig) -> tuple[int, ...]:
    *planes, height, width = args.signal.shape
    band_size, filters = args.options.geometry.band_size, dwt.filters
    rows, cols = band_size[-2:] if args.bands_out or params.needs_grad else (1, 1)
    if args.signal_out or RELU_MASK in args.tensors:  # The threads must cover the signal too.
        # In upsampling, pairs of rows and of depth indices start one earlier if `pad_left` is odd.
        row_shift = filters.height.pad_left % 2 if args.signal_out else 0
        rows = max(rows, -(-(height + row_shift) // filters.height.step))
        cols = max(cols, -(-width // filters.width.step))
    if dwt.is_3d:
        planes[2] = (planes[2] + filters.pad_left % 2 + 1) // 2 if args.signal_out else band_size[0]
    return *planes, rows, cols


def _select_fused_tile(args: LevelArgs, dwt: DwtConfig, params: ParamConfig) -> Tile:
    options, taps = args.options, params.taps
    # The key is "<bands>_<pass><axes>"; configs/dwt_fused.csv explains the parts.
    direction = "up" if args.signal_out else "down"
    one_axis = "_across" if dwt.filters.width.step == 2 else "_downwards"
    bands = "low" if options.band_format == "low" else "bands"
    axes = (one_axis, "", "_deep")[len(options.geometry.dims) - 1]
    kernel = f"{bands}_{'learning' if params.needs_grad else direction}{axes}"

    signal_dtype, low_dtype, _ = options.dtypes
    channel_bytes = max(signal_dtype.itemsize, low_dtype.itemsize)
    if options.band_format == "interleaved":
        channel_bytes *= dwt.bands.count
    fits_rgb = taps == 2 or (taps == 4 and signal_dtype.itemsize < 8 and kernel != "bands_learning")
    return select_tile(
        kernel,
        taps,
        args.signal,
        options.channels_last,
        min_cols=2 if RELU_MASK in args.tensors else 1,  # A thread needs whole bytes of the mask.
        max_channels=max(VECTOR_BYTES // channel_bytes, 1),
        allow_rgb=fits_rgb and options.bands_per_tensor == 1 and not dwt.is_3d,
    )


def _find_config_error(key: TileKey, config: TileConfig) -> str | None:
    is_3d = key.kernel.endswith("_deep")
    is_downsampling = key.kernel.startswith(("low_down", "bands_down"))
    return tiles.find_loop_error(config, can_unroll=is_downsampling and not is_3d, can_prefetch=not is_3d)


tiles.register_table("dwt_fused.csv", _find_config_error)


def make_signal_in_layout(level: FusedLevel) -> TensorLayout | None:
    signal, geometry, filters = level.args.signal_in, level.args.options.geometry, level.dwt.filters
    if signal is None:
        return None
    # The signal is cropped where the last window stops, so that a NaN beyond it can't reach a gradient.
    height = min(geometry.size[-2], get_window_stop(filters.height, geometry.band_size[-2]))
    width = min(geometry.size[-1], get_window_stop(filters.width, geometry.band_size[-1]))
    return make_layout(
        signal,
        level.tile,
        filters.width.step * level.tile.cols,
        size=(height, width),
        max_padding=get_max_padding(level.padding.mode, filters),
        periods=level.padding.periods,
        starts_in_bounds=filters.width.step * (level.grid_shape[-1] - 1) < width,
    )


def make_relu_mask_layout(level: FusedLevel) -> TensorLayout | None:
    mask = level.args.tensors.get(RELU_MASK)
    return mask and make_layout(mask, level.tile, level.tile.cols // 2)


def get_band_col_step(level: FusedLevel) -> int:
    """Return 1 for an unaligned signal of 32 bits or more, where band vectors would only add variants."""
    signal = level.args.signal
    return 1 if signal.dtype.itemsize > 2 and analyze_strides(signal).col_alignment == 1 else level.tile.cols


def make_band_layouts(
    bands: list[TensorMeta], tile: Tile, col_step: int, config: BandConfig, **layout_options: Any
) -> tuple[TensorLayout, ...]:
    """Return one layout if it serves all the bands, and else one for each."""
    if config.packing == "channels":
        tile = tile.replace(channels=config.count * tile.channels)
    layouts = [make_layout(band, tile, col_step, **layout_options) for band in _deduplicate_bands(bands)]
    return tuple(layouts) if len(layouts) > 1 and len(set(layouts)) > 1 else (layouts[0],)


_get_memory_format = attrgetter("strides", "pointer_type")


def _deduplicate_bands(bands: list[TensorMeta]) -> list[TensorMeta]:
    """Return only the first band if all have the same strides, dtype and alignment."""
    return bands[:1] if len(bands) > 1 and len(set(map(_get_memory_format, bands))) == 1 else bands


def swap_depth_and_height(layout: TensorLayout, max_padding: int) -> TensorLayout:
    """In 3-D, threads load a window along the depth as the rows of one fragment.

    That keeps the number of accesses low, and with it Triton's compile time.
    """
    is_short = (layout.depth_period or layout.depth) < max_padding
    return layout._replace(
        depth_stride=layout.row_stride,
        row_stride=layout.depth_stride,
        depth=layout.height,
        height=layout.depth,
        depth_period=layout.row_period,
        row_period=layout.depth_period,
        access=layout.access.replace(
            depth_as_rows=True, multi_period_padding=layout.access.multi_period_padding or is_short
        ),
    )
