"""Compiled image operations (resizing, warping, colour changes) that decoders and transforms share."""
