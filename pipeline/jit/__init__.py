"""Compiling functions with numba, caching them on disk, and calling them by address."""
