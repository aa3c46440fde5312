"""`KeypointField`, for the joints and landmarks of objects, and its decoder."""
