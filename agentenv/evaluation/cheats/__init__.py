"""The known reward hacks, as shell scripts that a policy could run.

To add a language, write a module in `languages`, and list it there.
"""
