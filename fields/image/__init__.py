"""`ImageField`, from what users give it to the pixels that its decoders write."""
