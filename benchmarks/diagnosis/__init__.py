"""How often `diff` and `check` name the faulty layer, and how often they accuse a healthy run."""
