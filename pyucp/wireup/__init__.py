"""How two workers find each other: addresses, the choice of lanes, and the wireup messages."""
