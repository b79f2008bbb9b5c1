"""Saves an engine's envs, and loads them. Its executor deals with their machines."""
