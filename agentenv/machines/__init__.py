"""The two ways to make a machine. Above this package, nothing knows which is in use."""
