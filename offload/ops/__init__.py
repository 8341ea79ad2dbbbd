"""The operations that layers emit and back ends implement, with their operands."""
