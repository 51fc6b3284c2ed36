"""What a target is: its loss under mixing, and the score of one sample. Start with `base.py`."""
