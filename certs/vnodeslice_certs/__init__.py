"""Issuing, inspecting and rotating certificates."""
