"""The image cache: what it holds, how entries get in, and how they are evicted."""
