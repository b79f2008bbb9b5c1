"""Adapters for trainers. Each needs an optional extra, and `import agentenv` loads none."""
