"""Each snippet in docs/migration.md reproduces the third-party block that it replaces.

A test's docstring states that block's formula.
"""

import itertools

import pytest
import pywt
import torch
import torch.nn.functional as F
from support.documentation import DOCS_DIRECTORY, read_code_blocks
from support.tensors import get_pywt_filter_bank, make_float64_noise

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")

SETUP_BLOCK, *SNIPPET_BLOCKS = read_code_blocks(DOCS_DIRECTORY / "migration.md", "python")


def run_page(**inputs):
    """Run the page's snippets with `inputs` in place of its own, and return their variables."""
    namespace = {}
    exec(SETUP_BLOCK, namespace)
    namespace.update(inputs)
    exec("\n".join(SNIPPET_BLOCKS), namespace)
    return namespace


@pytest.fixture
def x():
    return make_float64_noise(2, 3, 12, 16)


@pytest.fixture
def video():
    return make_float64_noise(2, 3, 9, 8, 12)


@pytest.fixture
def series():
    return make_float64_noise(2, 3, 22)


def assert_float64_close(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-12)


def compute_signed_block_sums(x, sign_patterns):
    """Return half the signed sum of each 2×2 block, in row-major order, one channel group per pattern."""
    phases = x[..., ::2, ::2], x[..., ::2, 1::2], x[..., 1::2, ::2], x[..., 1::2, 1::2]
    sums = [
        sum(phase if sign == "+" else -phase for sign, phase in zip(signs, phases, strict=True))
        for signs in sign_patterns.split()
    ]
    return torch.cat(sums, 1) / 2


def build_separable_kernels(low_pass, high_pass):
    filters = torch.tensor([low_pass, high_pass], dtype=torch.float64)
    kernels = [
        torch.outer(height_filter, width_filter) for width_filter in filters for height_filter in filters
    ]
    return torch.stack(kernels)[:, None]


def build_banded_matrix(taps, size):
    """Row i holds `taps`, starting at column 2i − (len(taps)/2 − 1)."""
    taps = torch.tensor(taps, dtype=torch.float64)
    rows = [F.pad(taps, (offset, size - 2 - offset)) for offset in range(0, size, 2)]
    return torch.stack(rows).narrow(1, len(taps) // 2 - 1, size)


def compute_bands_with_matrices(x, wavelet):
    """Return L X Lᵀ, L X Hᵀ, H X Lᵀ and H X Hᵀ, where L and H hold the synthesis filters."""
    synthesis_filters = pywt.Wavelet(wavelet).filter_bank[2:]
    height, width = x.shape[-2:]
    return [
        build_banded_matrix(height_filter, height) @ x @ build_banded_matrix(width_filter, width).T
        for height_filter, width_filter in itertools.product(synthesis_filters, repeat=2)
    ]


@pytest.mark.parametrize("size", [(12, 16), (11, 13)])
def test_matches_haar_wavelet_downsampling(size):
    """The concatenated bands of PyWavelets' Haar transform in `zero` mode."""
    x = make_float64_noise(2, 3, *size)
    approximation, details = pywt.dwt2(x.numpy(), "haar", "zero")
    expected = torch.cat([torch.from_numpy(band) for band in (approximation, *details)], 1)
    assert_float64_close(run_page(x=x)["hwd"], expected)


def test_matches_wave_vit(x):
    """Four concatenated depthwise convolutions with the reversed Haar filters."""
    haar = pywt.Wavelet("haar")
    kernels = build_separable_kernels(haar.dec_lo[::-1], haar.dec_hi[::-1])
    bands = [F.conv2d(x, kernel.expand(3, 1, 2, 2), stride=2, groups=3) for kernel in kernels]
    variables = run_page(x=x)
    assert_float64_close([variables["wave_vit"], variables["restored"]], [torch.cat(bands, 1), x])


def test_matches_wtconv(x):
    """One grouped convolution, padded by taps/2 − 1, with a transposed convolution as the inverse."""
    db2 = pywt.Wavelet("db2")
    analysis_kernels = build_separable_kernels(db2.dec_lo[::-1], db2.dec_hi[::-1])
    synthesis_kernels = build_separable_kernels(db2.rec_lo, db2.rec_hi)
    y = F.conv2d(x, analysis_kernels.repeat(3, 1, 1, 1), stride=2, padding=1, groups=3)
    reconstructed = F.conv_transpose2d(y, synthesis_kernels.repeat(3, 1, 1, 1), stride=2, padding=1, groups=3)
    bands = run_page(x=x)["wtconv"]
    assert_float64_close(bands, y.view(2, 3, 4, 6, 8))
    assert_float64_close(
        tp.wavelet_up2d(bands.flatten(1, 2), "db2", mode="zero", interleave=True), reconstructed
    )


def test_matches_wavecnet_and_wavesnet(x):
    """Products with banded matrices on both sides."""
    bands = compute_bands_with_matrices(x, "bior2.2")
    variables = run_page(x=x)
    assert_float64_close([variables["wavecnet"], *variables["wavesnet"]], [bands[0], *bands])
    assert_float64_close(
        tp.wavelet_down2d(x, "db2", mode="zero")[:, :3], compute_bands_with_matrices(x, "db2")[0]
    )


def test_matches_cosmos(x):
    """Each level filters along the width, then along the height, and divides all four bands by 2."""
    expected = x
    for _ in range(2):
        expected = compute_signed_block_sums(expected, "++++ ++-- +-+- +--+") / 2
    assert_float64_close(run_page(x=x)["cosmos"], expected)


def test_matches_mwcnn(x):
    assert_float64_close(run_page(x=x)["mwcnn"], compute_signed_block_sums(x, "++++ -+-+ --++ +--+"))


def test_matches_swagan(x):
    """True convolutions, which flip their kernels, with the products of (1, 1)/√2 and (−1, 1)/√2."""
    kernels = build_separable_kernels([1, 1], [-1, 1]).flip(2, 3) / 2
    bands = [F.conv2d(x, kernel.expand(3, 1, 2, 2), stride=2, groups=3) for kernel in kernels]
    assert_float64_close(run_page(x=x)["swagan"], torch.cat(bands, 1))


def test_matches_invertible_rescaling(x):
    """A quarter of each 2×2 block's sum, and of its horizontal, vertical and diagonal differences."""
    assert_float64_close(run_page(x=x)["rescaling"], compute_signed_block_sums(x, "++++ +-+- ++-- +--+") / 2)


def test_matches_blur_pool(x):
    """The 3-tap binomial filter at stride 2, after reflection padding by one pixel."""
    taps = torch.tensor([1, 2, 1], dtype=torch.float64) / 4
    kernel = torch.outer(taps, taps).expand(3, 1, 3, 3)
    blurred = run_page(x=x)["blurred"]
    assert_float64_close(blurred, F.conv2d(F.pad(x, [1] * 4, "reflect"), kernel, stride=2, groups=3))
    assert_float64_close(blurred, pytest.importorskip("timm.layers").BlurPool2d(3).double()(x))


def test_matches_wdm_3d():
    """Haar's synthesis filters as a matrix per axis. Bands are ordered LLL, LLH … by depth, height, width."""
    volume = make_float64_noise(2, 3, 4, 6, 8)
    synthesis_filters = pywt.Wavelet("haar").filter_bank[2:]
    matrices_by_axis = [
        [build_banded_matrix(taps, size) for taps in synthesis_filters] for size in volume.shape[2:]
    ]
    expected = [
        torch.einsum("ad,bh,ew,ncdhw->ncabe", *matrices, volume)
        for matrices in itertools.product(*matrices_by_axis)
    ]
    assert_float64_close(list(run_page(volume=volume)["wdm"]), expected)


def test_matches_wf_vae(video):
    """Eight causal convolutions with weights of ±0.3536, whose signs change fastest along the width."""
    signs = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64)
    kernels = 0.3536 * torch.einsum("at,bh,cw->abcthw", signs, signs, signs).flatten(0, 2)
    padded = F.pad(video, (0, 0, 0, 0, 1, 0), "replicate")
    bands = [F.conv3d(padded, kernel.expand(3, 1, 2, 2, 2), stride=2, groups=3) for kernel in kernels]
    assert_float64_close(run_page(video=video)["wf_vae"] * 0.3536 * 8**0.5, torch.cat(bands, 1))


def test_matches_cosmos_video(video):
    """Each level applies Haar's two filters along time, height and width, and divides by √8."""
    expected = video[:, :, [0, 0, 0, *range(9)]]
    for _ in range(2):
        bands = [expected]
        for dim in (2, 3, 4):
            phases = [band.unflatten(dim, (-1, 2)).unbind(dim + 1) for band in bands]
            bands = [(even + sign * odd) / 2**0.5 for even, odd in phases for sign in (1, -1)]
        expected = torch.cat(bands, 1) / 8**0.5
    tokens = run_page(video=video)["cosmos_video"]
    assert_float64_close(tokens, expected)
    assert_float64_close(tp.wavelet_up3d(tp.wavelet_up3d(tokens, norm="mean"), norm="mean")[:, :, 3:], video)


def test_matches_wtconv1d(series):
    """One grouped convolution with the reversed analysis filters, padded by taps/2 − 1."""
    filters = get_pywt_filter_bank("db2")[:2].flip(1)
    y = F.conv1d(series, filters.repeat(3, 1)[:, None], stride=2, padding=1, groups=3)
    assert_float64_close(run_page(series=series)["wtconv1d"], y.view(2, 3, 2, 11))


def test_matches_wpmixer(series):
    """`DWT1DForward` returns PyWavelets' bands in `zero` mode, finest level first."""
    approximation, *details = map(torch.from_numpy, pywt.wavedec(series.numpy(), "db2", "zero", 2))
    variables = run_page(series=series)
    assert_float64_close(
        [variables["low"], variables["highs"], variables["rebuilt"]], [approximation, details[::-1], series]
    )


def test_matches_ptwt(x):
    ptwt = pytest.importorskip("ptwt")
    coeffs = ptwt.wavedec2(x, "db2", level=2)
    variables = run_page(x=x)
    assert_float64_close(
        [variables["ptwt_bands"], variables["ptwt_image"]], [coeffs, ptwt.waverec2(coeffs, "db2")]
    )
    assert len(ptwt.wavedec2(x, "db2")) == len(tp.wavedec2(x, "db2", levels=None))


def test_matches_pytorch_wavelets(x):
    """As documented: PyWavelets' bands, finest level first, with each level stacked as (N, C, 3, h, w)."""
    approximation, *details = pywt.wavedec2(x.numpy(), "db2", "zero", 2)
    stacked_details = [torch.stack([torch.from_numpy(band) for band in level], 2) for level in details[::-1]]
    variables = run_page(x=x)
    assert_float64_close(
        [variables["yl"], variables["yh"], variables["image"]],
        [torch.from_numpy(approximation), stacked_details, x],
    )
