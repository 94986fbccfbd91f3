"""Installs and uninstalls vnodeslice in a cluster, and rotates its certificates."""
