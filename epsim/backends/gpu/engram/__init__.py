"""Runs an Engram fetch, with a library's own kernels or with epsim's, on NCCL's own device code and software NICs."""

from epsim.backends.gpu.engram.observe_fetch import FetchObservation, fetch

__all__ = ["FetchObservation", "fetch"]
