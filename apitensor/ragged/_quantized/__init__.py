"""A compressed index."""
