"""Tasks: what an episode asks, how it starts, and how it is graded."""
