"""The arithmetic of a sweep. `interface` is the contract, `reference` its plain form, the rest fast."""
