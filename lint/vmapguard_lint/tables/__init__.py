"""What is typed in and not computed: limits, and groups of ops."""
