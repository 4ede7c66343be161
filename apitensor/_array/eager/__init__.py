"""Eager calls: dispatch to compiled programs, and size buckets, which keep those programs few."""
