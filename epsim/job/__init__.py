"""A scenario with every value filled in: its topology graph, its token routing, and the model's constants."""
