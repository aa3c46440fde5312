"""`BoxField`, for bounding boxes, and its decoders."""
