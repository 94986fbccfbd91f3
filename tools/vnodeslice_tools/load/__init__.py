"""`vnodeslice load`: drives a cluster through a scenario, and measures the service-level indicators."""
