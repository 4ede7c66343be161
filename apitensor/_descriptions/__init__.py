"""What the XLA path of an operation and its kernel both need to know. Nothing here imports Pallas."""
