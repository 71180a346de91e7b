"""Compares the time model with a table of measured times (`epsim validate`), and fits it (`epsim calibrate`)."""
