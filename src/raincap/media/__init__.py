"""Photos in and out: finding them, decoding them, and their metadata."""
