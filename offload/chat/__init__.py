"""Renders a conversation with the model's chat template."""
