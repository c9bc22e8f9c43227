"""Validation, options, geometry and filter banks, which the kernels and the reference share."""
