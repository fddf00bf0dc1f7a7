"""The analyses that need no batched values: pointwise tags, aliasing, and old spellings of vmap."""
