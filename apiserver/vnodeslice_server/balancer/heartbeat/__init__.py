"""What a heartbeat does: pure code that renews a lease and turns a member's reports into writes."""
