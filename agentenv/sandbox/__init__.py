"""Single machines, their snapshots, and the background work that keeps spares warm."""
