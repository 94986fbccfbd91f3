"""What users write against: Member, Controller, Request and Held, and the queue and workers behind them."""
