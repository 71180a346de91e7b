"""The time of a whole forward pass, from the compute model and the simulated dispatch and combine."""
