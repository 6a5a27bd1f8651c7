"""How often `check` and `diff` pass a gross error, accuse a healthy run, and name the faulty layer."""
