"""Whole blocks, models and searches that the benchmarks time."""
