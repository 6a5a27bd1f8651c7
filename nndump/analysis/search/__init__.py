"""Says why a trial failed, by finding the fault that reproduces the device's values."""
