"""The structure of a model: its weight layers, their activations and its residual branches."""
