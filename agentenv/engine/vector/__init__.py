"""Gymnasium's interfaces to the engine: a single env, and a vector env."""
