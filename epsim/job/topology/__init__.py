"""Hardware as a networkx graph, and the routes through it."""
