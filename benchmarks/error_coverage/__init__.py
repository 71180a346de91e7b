"""Measures the share of upstream error messages that `epsim diagnose` recognises. `__main__.py` gives the usage."""
