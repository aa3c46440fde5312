"""Local files: naming them, reading and mapping them, and replacing them atomically."""
