"""The env families."""
