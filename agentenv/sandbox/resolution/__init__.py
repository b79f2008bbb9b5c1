"""Turns what the user asked for into an image and a machine spec, building where it must."""
