"""What vmap does with each op, and the remedy."""
