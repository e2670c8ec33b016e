"""What users type: each option declared once, and parsed once."""
