"""The one loop: schedule a batch, run a sweep, pass each new token through its gate."""
