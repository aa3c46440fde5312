"""Bytes on disk. `docs/format.md` specifies them. Nothing here imports numba or torch."""
