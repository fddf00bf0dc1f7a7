from vmapguard_lint.rule import Example, Rule

UNREADABLE = "VG001"

unreadable_file = Rule(
    UNREADABLE,
    "unreadable-file",
    summary="A file that cannot be read or parsed, or is past a limit of size or nesting",
    why="""
    Nothing in such a file is linted, so it must not pass for a clean one. It gets this one finding,
    and the other files are linted as usual.

    The rule is always on, and neither a comment nor the baseline hides it. To leave a file out, add
    it to `extend-exclude`.
    """,
    examples=Example.from_diff("""
      def double(x):
    -     return 2 * * x  # VG001
    +     return 2 * x
    """),
)
