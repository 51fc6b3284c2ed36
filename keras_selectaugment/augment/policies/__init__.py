"""AutoAugment, RandAugment, TrivialAugment and their tables."""
