"""Saves: machines and facts about them, in a folder or an object store."""
