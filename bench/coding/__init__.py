"""Coding episodes on sympy, in agentenv and in a real Docker engine."""
