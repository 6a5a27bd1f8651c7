"""Which network, request or tensor goes with which on the other side."""
