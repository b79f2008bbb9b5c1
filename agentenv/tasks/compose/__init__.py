"""Reads Docker Compose files into containers."""
