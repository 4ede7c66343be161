"""Keys, the views that they make, and reads and writes through those views."""
