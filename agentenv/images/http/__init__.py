"""The one HTTP client: for registries, a Dockerfile's ADD, and Firecracker's release."""
