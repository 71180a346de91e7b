"""The formats of the files that users store: scenarios with their faults, results and calibrations."""
