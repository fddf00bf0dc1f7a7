"""The built-in rules, one to a module. Every `Rule` that a module here declares is registered."""
