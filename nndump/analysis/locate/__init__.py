"""Gathers the evidence on a whole network or pair of networks: every output's error, and each origin of it."""
