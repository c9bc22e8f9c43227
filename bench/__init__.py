"""Benchmarks, checks and the papers' experiments. The library never imports this package."""
