"""The driver of DataAnalysis-v0, and the check of its answers."""
