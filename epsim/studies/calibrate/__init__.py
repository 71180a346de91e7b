"""Holding the model to measured times: predicting a table of them, and fitting the constants to it."""
