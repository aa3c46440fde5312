"""Datasets behind fsspec URLs: requests, the disk cache of fetched blocks, and uploads."""
