"""The two ways to answer a scenario, the simulator and real GPUs, and the comparison of their results."""
