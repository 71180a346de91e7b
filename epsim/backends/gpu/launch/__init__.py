"""Starts and stops the rank processes, and the MPS daemon that lets them share a GPU."""
