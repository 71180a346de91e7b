"""Helpers that know nothing about expert parallelism: errors, files, the cache folder, and arithmetic."""
