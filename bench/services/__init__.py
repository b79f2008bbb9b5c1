"""An app with a database, in agentenv and in a real Docker engine."""
