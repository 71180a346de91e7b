"""Describes a cluster as a networkx graph, places the ranks on it, and finds the routes between them."""
