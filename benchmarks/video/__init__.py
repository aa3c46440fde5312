"""Benchmarks of video."""
