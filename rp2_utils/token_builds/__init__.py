"""Writing training sets: a shuffled set of a given size and mix, in a trainer's format."""
