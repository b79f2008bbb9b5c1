"""Machines that are Firecracker microVMs, restored from memory-mapped snapshots."""
