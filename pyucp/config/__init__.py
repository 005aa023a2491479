"""Settings: what they are, how their values are spelt, and where they are read from."""
