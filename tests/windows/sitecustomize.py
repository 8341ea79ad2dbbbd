"""Runs at the start of each Python process under Wine, to cover two gaps of Wine 8."""

import os
import socket

_ERROR_PRIVILEGE_NOT_HELD = 1314


def _refuse(*_, **__):
    raise OSError(0, "A required privilege is not held by the client", None, _ERROR_PRIVILEGE_NOT_HELD)


# Wine reports that it has made a symbolic link, and makes none. Windows refuses them to most users.
os.symlink = _refuse

# Wine refuses these options, which Anthropic's client sets if Python has them.
for name in ("TCP_KEEPCNT", "TCP_KEEPIDLE", "TCP_KEEPINTVL"):
    vars(socket).pop(name, None)
