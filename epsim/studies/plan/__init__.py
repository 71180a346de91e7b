"""Studies for a buyer: which hardware, how wide, at what cost, and what each saving would cost."""
