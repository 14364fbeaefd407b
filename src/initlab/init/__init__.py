"""Apply an initialiser to a model."""
