"""Runs at the start of each Python process under Wine.

Wine 8 reports that it has made a symbolic link, and makes none. Windows refuses them to most users.
"""

import os

_ERROR_PRIVILEGE_NOT_HELD = 1314


def _refuse(*_, **__):
    raise OSError(0, "A required privilege is not held by the client", None, _ERROR_PRIVILEGE_NOT_HELD)


os.symlink = _refuse
