"""Top-k pooling of matches."""
