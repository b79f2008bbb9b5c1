"""Single envs on loan, for trainers that run each rollout in a thread or a coroutine."""
