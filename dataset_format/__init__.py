"""The file format, and reading and writing it. `docs/format.md` specifies it. Nothing here imports numba or torch."""
