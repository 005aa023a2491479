"""Active messages: a header and data, delivered to the handler that the receiver has set for an id."""
