"""Determinant pooling.

A thread first computes every window of its fragment in float32, and sets a bit for each whose error bound is
too large. The program then loops until no bit is left: each thread loads its first such window again, and
recomputes it in float64.
"""
