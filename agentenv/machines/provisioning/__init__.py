"""Starts machines in the background, sets them up, and tears them down."""
