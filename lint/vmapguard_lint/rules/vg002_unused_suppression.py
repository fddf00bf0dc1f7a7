from vmapguard_lint.rule import Example, Rule

UNUSED_SUPPRESSION = "VG002"

unused_suppression = Rule(
    UNUSED_SUPPRESSION,
    "unused-suppression",
    summary="A `# vmapguard: ignore` comment that suppresses nothing (off by default)",
    why="""
    A comment that has outlived its finding would hide the next fault on that line. One with a
    misspelt code never hid anything.

    Turn the rule on with `--extend-select VG002`. It leaves alone a comment for a rule that is off.
    """,
    examples=Example.from_diff("""
    - torch.vmap(torch.sin)(torch.ones(3))  # vmapguard: ignore[VG201]  # VG002
    + torch.vmap(torch.sin)(torch.ones(3))
    """),
)
