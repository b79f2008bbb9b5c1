"""The driver of WebBrowser-v0."""
