"""The schedulers, which make every choice of a run that explores the orders of events instead of timing them."""
