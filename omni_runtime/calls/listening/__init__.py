"""The caller's side: from sound to turns and their words."""
