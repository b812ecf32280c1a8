"""Generation for many prompts at once."""
