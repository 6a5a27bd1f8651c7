"""The result of `profile`, for the terminal and as JSON."""
