"""E2B's HTTP API: what each request means, and the JSON of its answer."""
