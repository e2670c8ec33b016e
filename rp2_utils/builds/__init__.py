"""`rp2 build`: a shuffled training set of a given size and mix."""
