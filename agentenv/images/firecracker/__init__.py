"""Installs Firecracker and a guest kernel."""
