"""Attention within each sequence."""
