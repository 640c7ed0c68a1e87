"""What surrounds a run and is not counted against the size cap."""
