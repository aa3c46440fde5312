"""The transforms, one idea a file. `stoker.transforms` re-exports them."""
