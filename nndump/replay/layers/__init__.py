"""What each layer computes: one module a family."""
