"""Private: the manifest's sections, which `schema` puts together."""
