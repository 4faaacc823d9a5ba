"""The line that spent the time, when a signal is answered only on entering a function."""

from __future__ import annotations

import dis
import re
from types import FrameType

# Instructions that take no time to speak of, and run none of the script's own code.
_TRIVIAL = re.compile(r"LOAD_|PUSH_NULL|PRECALL|KW_NAMES|EXTENDED_ARG|NOP")


def before_call(frame: FrameType) -> int:
    """The frame's line or, if that had only looked names up before its call, the one before.

    Python answers no signal while it runs an operator or frees a large list. That waits for the
    next call, which may be on the next line.
    """
    starts = {offset: line for offset, line in dis.findlinestarts(frame.f_code) if line}
    done = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti]
    start = max(offset for offset in starts if offset <= frame.f_lasti)
    own = [x for x in done if x.offset >= start]
    earlier = [line for offset, line in starts.items() if offset < start]
    is_plain_call = own[-1].opname.startswith("CALL") and not own[0].is_jump_target
    if earlier and is_plain_call and all(_TRIVIAL.match(x.opname) for x in own[:-1]):
        return earlier[-1]
    return frame.f_lineno
