"""Checkers judge a finished simulation: deadlocks, missed deadlines, and lost or duplicated tokens."""
