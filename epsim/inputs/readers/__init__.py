"""Parsers for the files that other tools write, with one module per format."""
