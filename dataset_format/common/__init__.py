"""Small helpers that every part of Stoker uses. They know nothing of the file format."""
