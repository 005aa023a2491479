"""What runs in the subprocess. It imports only the standard library and, by relative imports, itself."""
