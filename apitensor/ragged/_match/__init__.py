"""The match matrices."""
