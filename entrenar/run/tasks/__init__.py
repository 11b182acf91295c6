"""Private: a module for each task. `manifest.tasks` is their registry."""
