"""The shapes and the data that the benchmarks run on."""
