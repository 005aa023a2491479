"""Tagged messages: the matcher, the eager protocols, and the receiving side."""
