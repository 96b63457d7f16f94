"""Action noise, and the novelty bonus."""
