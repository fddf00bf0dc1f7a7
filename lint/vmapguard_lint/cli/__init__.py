"""The commands `vmapguard lint` and `vmapguard rule`."""
