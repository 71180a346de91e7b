"""Models, and which experts their tokens go to."""
