"""Root images and the guest kernel."""
