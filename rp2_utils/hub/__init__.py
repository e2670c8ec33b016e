"""Kept for the copies of the loading script that users have, which import from here."""
