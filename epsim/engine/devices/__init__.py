"""The simulated hardware: QPs, flags, token buffers, barriers, ring buffers and the network."""
