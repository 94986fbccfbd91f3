"""Informers: caches that hold only a member's own objects, and prove them fresh before work begins."""
