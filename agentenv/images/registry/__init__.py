"""Pulls from registries, and the HTTP that every download uses."""
