"""Describing data without writing it: plan, stats and show."""
