"""A scenario with every value filled in: its topology, its token routing, and the constants of the time model."""
