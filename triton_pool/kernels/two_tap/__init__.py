"""Wavelet pooling with filters of 2 taps: all levels in one launch."""
