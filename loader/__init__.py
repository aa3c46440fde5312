"""Reading a dataset: `Loader` for training, `Dataset` for single samples."""
