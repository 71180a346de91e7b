"""SimPy devices, and the verbs with which a protocol's programs use them. It knows no library.

Time is in microseconds, and a rate in bytes per microsecond unless its name says otherwise.
"""
