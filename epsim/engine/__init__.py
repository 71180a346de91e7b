"""The discrete-event simulator: SimPy devices, the verbs that programs run on them, and the checkers of a run.

The engine imports no library. Times are in microseconds, and rates are in bytes per microsecond unless a name gives
another unit.
"""
