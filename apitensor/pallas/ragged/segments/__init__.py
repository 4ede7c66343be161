"""The kernels that reduce, broadcast and move the sequences of a `Ragged`."""
