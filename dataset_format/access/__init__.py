"""From the paths, URLs and patterns that users give to the local or remote code that serves them."""
