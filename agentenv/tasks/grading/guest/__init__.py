"""Programs that run in a guest, for its verifier."""
