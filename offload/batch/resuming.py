"""What an output already holds of a job."""

import json
from typing import NamedTuple

from offload.batch.lines import DEFAULT_ID
from offload.batch.output import Output
from offload.batch.records import INVALID, Stamp
from offload.batch.worklist import Worklist
from offload.errors import UsageError


class Earlier(NamedTuple):
    num_answered: int
    num_failed: int


def resume(output: Output, worklist: Worklist, model: str) -> Earlier:
    """Mark those lines as done. An error record goes, unless its line is still there and still bad."""

    def stands(stamp: Stamp) -> bool:
        return stamp.digest == worklist.digest(stamp.custom_id) and stamp.error_code in (None, INVALID)

    def refusal(whose: str) -> UsageError:
        return UsageError(f"{output.name} holds results {whose}. Give -o another file.")

    counts, num_stale, any_known, stranger = [0, 0], 0, False, None
    for stamp in output.stamps():
        key, is_known = f"{json.dumps(stamp.custom_id):.80}", worklist.digest(stamp.custom_id) is not None
        any_known |= is_known
        if stamp.model != model:
            raise refusal("of another model, or of another --compress")
        if stands(stamp):
            counts[bool(stamp.error_code)] += worklist.finish(stamp.custom_id)
        elif stamp.error_code:
            num_stale += 1
            if not str(stamp.custom_id).startswith(DEFAULT_ID):  # which a mended line may have lost
                stranger = key
        elif is_known:
            raise refusal(f"of another input: the request {key}, or a flag for its reply, was different")
        else:
            raise refusal(f"of another input: this one has no {key}")
    if stranger and not any_known:
        raise refusal(f"of another input: this one has no {stranger}")
    if num_stale:
        output.keep(stands)
    output.mend()
    return Earlier(*counts)
