"""One process on each host: it starts the user's command, and links that host's agents to the hub."""
