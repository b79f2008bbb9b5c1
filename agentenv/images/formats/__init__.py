"""The file formats of layers and archives. Nothing here knows of the cache."""
