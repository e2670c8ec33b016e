"""Reading token builds and other tools' token files, alone or blended."""
