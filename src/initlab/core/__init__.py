"""The value types that all packages share, and errors. Nothing here imports torch."""
