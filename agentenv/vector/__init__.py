"""The episode loop that every env shares, and its two Gymnasium faces."""
