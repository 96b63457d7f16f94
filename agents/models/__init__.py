"""The torch modules of the off-policy critic."""
