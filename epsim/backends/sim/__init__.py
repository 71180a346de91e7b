"""The simulation backend, which predicts a job's outcome and times and says how far to trust them."""
