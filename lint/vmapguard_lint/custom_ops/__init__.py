"""A project's custom ops: where they are declared, their kernels, tags and vmap rules."""
