"""The built-in architectures, as ordinary modules."""
