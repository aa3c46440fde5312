"""Making one batch: its stages, its memory and the Python threads that take it through them."""
