"""User namespaces on the host: the id mapping, and helpers that work inside it."""
