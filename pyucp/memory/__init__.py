"""Memory that peers may reach: the regions that a user has mapped, and the keys to them."""
