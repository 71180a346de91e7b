"""Compares the compute model with tables of measured kernel and step times, and fits its constants to them."""
