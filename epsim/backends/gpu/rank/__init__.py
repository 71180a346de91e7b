"""The program that each rank process runs. Only this package imports torch."""
