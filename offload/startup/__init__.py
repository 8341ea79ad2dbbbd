"""From the user's settings to a machine that is open, checked and measured, and a plan for it."""
