"""Per-layer measurements of a model on one batch."""
