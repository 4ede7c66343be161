"""What Pallas has no operation for, in PTX or MLIR."""
