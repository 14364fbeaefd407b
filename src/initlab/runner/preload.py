"""The fork server imports this module, so that each worker starts with torch and Lightning."""

from initlab.core.garbage_collection import pause_garbage_collection

with pause_garbage_collection():
    import initlab.runner.workers  # noqa: F401
