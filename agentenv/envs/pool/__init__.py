"""Single envs on lease, for trainers that run each rollout in a thread or a coroutine."""
