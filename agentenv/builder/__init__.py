"""Builds images from Dockerfiles and recipes, running their steps on machines."""
