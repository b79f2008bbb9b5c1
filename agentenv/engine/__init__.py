"""The engine: resets, steps and grades envs, for every front end. See docs/architecture.md."""
