"""A two-armed robot that shoots baskets (Barron 2019, section 5.4)."""
