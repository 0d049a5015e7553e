"""Several machines: the first supervises every rank, and each other runs an agent that relays its own."""
