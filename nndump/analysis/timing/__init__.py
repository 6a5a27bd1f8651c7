"""Where the time goes: a profile summed up, joined to a graph, and set against a baseline."""
