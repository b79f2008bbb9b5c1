"""Judges tasks and policies by running them."""
