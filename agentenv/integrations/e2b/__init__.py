"""The server of `agentenv serve --api e2b`. It has no public names: see docs/e2b.md."""
