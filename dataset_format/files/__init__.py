"""Local files: naming, reading, mapping and atomically replacing them, and reading tar archives."""
