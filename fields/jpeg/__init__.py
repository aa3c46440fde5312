"""The seekable JPEG decoder, and the index that makes it possible. `docs/architecture.md` explains both."""
