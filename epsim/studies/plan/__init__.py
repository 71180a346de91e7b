"""The planner behind `epsim plan`. It compares topologies, libraries and EP sizes for one model, by time and cost."""
