"""What the command's flags add to each line."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from offload.batch.lines import Line
from offload.engine.options import Options
from offload.errors import UsageError
from offload.protocol import Request, chat_request, completion_request


@dataclass(frozen=True)
class Defaults:
    options: Options = field(default_factory=Options)  # for those that a line leaves out
    system: str | None = None  # for chats that have no system message
    raw: bool = False  # lines of text are continued, not answered

    def request(self, line: Line, end_ids: Iterable[int] = (), has_template: bool = True) -> Request:
        """Without a model's `end_ids`, good only for finding a line's faults."""
        if line.fault:
            raise UsageError(line.fault)
        route, body = line.route, json.loads(line.body)
        if route == "text" and (self.system is not None or (has_template and not self.raw)):
            route, body = "chat", {"messages": [{"role": "user", "content": body}]}
        elif route == "text":
            body = {"prompt": body}
        request = (chat_request if route == "chat" else completion_request)(body, end_ids)
        prompts = request.prompts
        if route == "chat" and self.system is not None:
            messages = body["messages"]
            if not any(each.get("role") in ("system", "developer") for each in messages):
                prompts = [[{"role": "system", "content": self.system}, *messages]]
        # No result depends on the text that others have generated.
        extras = replace(request.extras, background=True, verbatim=True)
        options = self.options | request.options
        return replace(request, prompts=prompts, options=options, extras=extras, stream=False)

    def digest(self, line: Line) -> str:
        """Of what is asked, however it is spelled. Outputs hold it, so it must never change."""
        flags = {**self.options, "system": self.system, "raw": self.raw}
        given = {
            name: value for name, value in flags.items() if value not in (None, []) and value is not False
        }
        facts = line.custom_id, line.route, json.loads(line.body), line.fault is None, given
        return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=8).hexdigest()
