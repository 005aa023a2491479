"""What a protocol is, how one is chosen, and the link that it runs on."""
