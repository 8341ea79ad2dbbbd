"""How each family writes reasoning and tool calls: reading them out of a reply, and forcing their form."""

from offload.text.replies.dialect import Constraint, Dialect
from offload.text.replies.parser import Parser
from offload.text.replies.schemas import Tools

__all__ = ["Constraint", "Dialect", "Parser", "Tools"]
