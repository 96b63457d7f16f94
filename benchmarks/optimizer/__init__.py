"""NaturalGradient and SHPScheduler."""
