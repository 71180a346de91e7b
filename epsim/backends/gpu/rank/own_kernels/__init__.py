"""Runs epsim's own kernels and micro-benchmarks in a rank process."""
