"""A small trained video model that ships with the package, so that a first clip needs no download."""
