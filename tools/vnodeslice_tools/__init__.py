"""The `vnodeslice` command."""
