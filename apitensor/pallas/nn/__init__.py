"""The kernel of `apitensor.nn`."""
