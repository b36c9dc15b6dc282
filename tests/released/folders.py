"""Where each stored file lies."""

from pathlib import PurePath

from tests.released.programs import FILES

_FOLDERS = {
    "*.mlir.xz": "text",
    "*.tsm.xz": "programs",
    "*.pickle.xz": "programs",
    "*.tuning": "tuning",
    "tuned.json.xz": "tuning",
    "*.json.xz": "json",
}


def path_of(name):
    folders = (folder for pattern, folder in _FOLDERS.items() if PurePath(name).match(pattern))
    return FILES / next(folders, "") / name
