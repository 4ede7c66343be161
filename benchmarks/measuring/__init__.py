"""How a benchmark is described, timed and reported."""
