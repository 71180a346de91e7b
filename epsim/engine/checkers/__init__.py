"""The checkers, which examine a finished simulation for deadlocks, missed deadlines, lost requests and wrong tokens."""
