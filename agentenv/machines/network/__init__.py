"""The only way out of a guest: rules, and the proxy on the host that applies them."""
