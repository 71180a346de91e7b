"""Reads users' files, applies presets and defaults, and builds the `Job` that a backend runs."""
