"""Videos: how they are stored, and how clips are chosen from them."""
