"""What differs between two tensors, and why."""
