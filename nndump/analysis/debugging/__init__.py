"""`debug`: runs edited copies of a model on a device, to find each fault, a reproducer of it, and a way around it."""
