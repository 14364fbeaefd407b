"""Load datasets as NumPy arrays, and split them. Nothing here imports torch."""
