"""What NumPy has beyond the standard, by the chapters of its reference."""
