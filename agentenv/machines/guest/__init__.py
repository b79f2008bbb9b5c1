"""The host's side of the guest agent's API: calls on the channel, and handles on streams."""
