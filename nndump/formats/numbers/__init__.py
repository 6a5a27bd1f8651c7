"""Number text to arrays, and back."""
