"""MaxSim of many tokens against many rows on Hopper, in plain Pallas. One block of several warpgroups fills an SM."""
