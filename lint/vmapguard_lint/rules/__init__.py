"""The built-in rules, one to a module. Every `Rule` that a module here declares is registered.

A fix imports its rewrite when it is called, since a run that the cache answers must not load libcst.
"""
