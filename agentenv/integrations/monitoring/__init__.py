"""Metrics for Prometheus, its alerting rules, and JSON logs, from one section of a file."""
