"""Hydra composition, validation and cell identity."""
