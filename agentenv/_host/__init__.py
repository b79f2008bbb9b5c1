"""What every layer needs of the host: threads, files, options and user namespaces."""
