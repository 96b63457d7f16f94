"""From a raw observation, through an encoder, a body and a head, to an action in the environment's units."""
