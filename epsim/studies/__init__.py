"""Studies answer a command by building on runs: plans, sweeps, exploration, calibration and diagnosis."""
