"""`MaskField`, for segmentation masks, and its decoder."""
