"""Where workers live: in the caller's process, or in Ray actors."""
