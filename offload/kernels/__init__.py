"""The arithmetic of a sweep. `interface` is the contract, `reference` its plain form, `cpu` the fast one."""
