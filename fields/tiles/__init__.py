"""Tiles: images stored as bit-packed groups of numbers, which vector code can decode from any place.

`docs/tiles.md` specifies the bytes. Coefficient tiles hold a JPEG's DCT coefficients, and sample tiles hold pixels.
"""
