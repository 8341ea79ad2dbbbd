"""The presets for `--policy` and the machines for `--hardware`, installed as `offload.policies`."""
