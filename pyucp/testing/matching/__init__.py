"""The matching oracle: checks any implementation of tag matching against a reference model."""
