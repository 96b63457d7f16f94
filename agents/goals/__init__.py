"""Hindsight experience replay (Andrychowicz et al.): goals are replaced by ones that the episode later reached."""
