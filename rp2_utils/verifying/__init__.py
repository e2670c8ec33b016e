"""`rp2 verify`: read every file of a mirror, an export or a build, and say what is wrong."""
