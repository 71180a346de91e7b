"""The simulated hardware: send queues, flags, barriers, ring buffers and the network."""
