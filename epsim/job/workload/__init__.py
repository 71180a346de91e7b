"""The sizes of a model and its batch, and the experts that each token selects."""
