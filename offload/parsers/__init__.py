"""Reads reasoning and tool calls out of a reply, and writes the grammars that force their form."""
