"""How an episode is graded. `grader.py` is the way in."""
