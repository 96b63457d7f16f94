"""How long the agents and the commands take. Run these on an idle machine."""
