"""The files that users store: scenarios, faults, results and calibrations."""
