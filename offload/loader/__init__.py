"""Opens a model, measures the machine, makes a plan and builds the engine."""
