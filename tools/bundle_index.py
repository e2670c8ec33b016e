"""Rebuild the bundled index from a folder of the producer's missing-*.txt lists.

python -m tools.bundle_index FOLDER "where the lists are from" DATE
"""

import sys
from dataclasses import replace
from pathlib import Path

from rp2_utils.corpus import index
from rp2_utils.mirrors.refresh import build_index
from rp2_utils.storage.folder import Folder


def main(folder: str, source: str, date: str) -> None:
    built = replace(build_index(Folder.at(Path(folder))), source=source, date=date)
    for component, word in index.LISTS.items():
        # missing_duplicates.json is a link to the one real copy, at the top of the repository.
        path = Path(index.__file__).with_name(f"missing_{word}.json")
        path.write_bytes(built.to_json(component))


if __name__ == "__main__":
    main(*sys.argv[1:])
