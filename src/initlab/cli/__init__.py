"""The commands. Only this package prints, reads `sys.argv` or changes global process state."""
