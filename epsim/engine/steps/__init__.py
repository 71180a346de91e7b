"""Carries out the verbs of a role's program on the devices. `interpreter` chooses the function for each verb."""
