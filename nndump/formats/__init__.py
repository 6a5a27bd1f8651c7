"""One module a file format: bytes to core objects, and back."""
