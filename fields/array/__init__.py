"""Fields that hold arrays, tensors, bytes, text or JSON, and their decoders."""
