"""Each critic fits itself to the memory, and offers the actor an objective."""
