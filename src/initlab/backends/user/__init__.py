"""Backends that train with the user's own code, one network at a time."""
