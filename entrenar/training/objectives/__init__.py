"""Private: a module for each way to learn from preferences or rewards. The manifest offers them."""
