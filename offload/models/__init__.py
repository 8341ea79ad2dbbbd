"""Model families. Each maps a config to layer shapes and tensor names."""
