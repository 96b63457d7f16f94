"""The policy: from a raw observation, through an encoder, a body and a head, to an action in the env's units."""
