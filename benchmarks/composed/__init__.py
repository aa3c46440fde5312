"""Benchmarks of sources that compose: joins, mixtures, columns and rows of tokens."""
