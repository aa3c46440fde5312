"""Turns the paths, URLs and globs that users give into local or remote files, and opens those as a dataset."""
