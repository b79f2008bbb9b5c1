"""Programs that run in guests, on the image's own Python. Nothing here imports agentenv."""
