"""A random wavelet to start an adaptive layer from."""

import math

import numpy as np
import torch
from torch import Tensor

from triton_pool.reference.losses import compute_alias_residual, compute_reconstruction_residual

_MAX_STEPS = 60
_MAX_DRAWS = 100
_CONVERGED_LOSS = 1e-14
# Long filters converge slowly. This is far enough under the promised 1e-6 to survive rounding to float32.
_MAX_ACCEPTED_LOSS = 1e-7


def draw_random_bank(taps: int) -> Tensor:
    """Draw from U[−1, 1] with torch's generator, then descend to a wavelet whose low-pass sums to √2."""
    for _ in range(_MAX_DRAWS):
        bank = _minimize_residuals(torch.rand(4, taps, dtype=torch.float64, device="cpu").numpy() * 2 - 1)
        if bank is not None and _compute_curvature(bank) < max(16, 4 * taps):
            return torch.from_numpy(bank)
    raise RuntimeError(
        f"no wavelet of {taps} taps was found in {_MAX_DRAWS} random draws; pass one as `init`"
    )


def _compute_curvature(bank: np.ndarray) -> float:
    """Return that of the wavelet loss at its minimum. SGD at the paper's settings diverges from 27."""
    return 2 * np.linalg.norm(_compute_jacobian(bank)[:-1], 2) ** 2


def _compute_residuals(banks: np.ndarray) -> np.ndarray:
    filters = torch.from_numpy(banks)
    low_pass = filters[..., 0, :].sum(-1, keepdim=True) - math.sqrt(2)
    return torch.cat(
        [compute_alias_residual(filters), compute_reconstruction_residual(filters), low_pass], -1
    ).numpy()


def _compute_jacobian(bank: np.ndarray) -> np.ndarray:
    taps = bank.shape[1]
    signs = (-1.0) ** np.arange(taps)
    # The residuals are linear in each filter: the derivative by one tap is its partner filter, shifted.
    shifts = np.zeros((4, taps, 2 * taps - 1))
    alias = np.zeros_like(shifts)
    for tap in range(taps):
        shifts[:, tap, tap : tap + taps] = bank[[2, 3, 0, 1]]
        alias[:, tap, tap : tap + taps] = np.concatenate([bank[2:] * signs[tap], bank[:2] * signs])
    low_pass = np.zeros((4, taps, 1))
    low_pass[0] = 1
    return np.concatenate([alias, shifts, low_pass], -1).reshape(4 * taps, -1).T


def _minimize_residuals(bank: np.ndarray) -> np.ndarray | None:
    """Levenberg–Marquardt: tens of steps, where gradient descent takes thousands."""
    residuals, damping = _compute_residuals(bank), 1.0
    for _ in range(_MAX_STEPS):
        jacobian = _compute_jacobian(bank)
        normal = jacobian.T @ jacobian + damping * np.eye(bank.size)
        trial = bank - np.linalg.solve(normal, jacobian.T @ residuals).reshape(bank.shape)
        trial_residuals = _compute_residuals(trial)
        if trial_residuals @ trial_residuals < residuals @ residuals:
            bank, residuals, damping = trial, trial_residuals, max(damping / 4, 1e-10)
        else:
            damping *= 4
        if residuals @ residuals < _CONVERGED_LOSS:
            break
    return bank if residuals @ residuals < _MAX_ACCEPTED_LOSS else None
