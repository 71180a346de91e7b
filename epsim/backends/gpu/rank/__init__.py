"""The program of one rank. Only this package imports torch, and only rank processes import it."""
