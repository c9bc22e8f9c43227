"""The host side of each operation: its options, its output shapes and the choice of its kernels.

Nothing here imports Triton. Each operator names its planners in `triton_pool.kernels` by a string.
"""
