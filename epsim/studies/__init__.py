"""Studies run many simulations to give one answer."""
