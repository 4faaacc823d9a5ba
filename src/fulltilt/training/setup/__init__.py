"""From the user's request to a resolved configuration, and from that to a trainer."""
