"""Compiled building blocks for pixels, shared by decoders and transforms."""
