"""Index arithmetic, loads and stores that all kernels share."""
