"""Helpers that know nothing about expert parallelism: errors, files, the cache folder and arithmetic.

The pytest plugin imports the errors, the shipped paths and the file readers in every pytest run, so those modules
must not import numpy, pydantic or networkx.
"""
