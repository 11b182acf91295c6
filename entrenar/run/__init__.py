"""Private: a run, from a manifest to a finished folder. `entrenar.train` is its public name."""
