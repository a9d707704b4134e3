"""Making libraries work in a rank as they do in a script."""
