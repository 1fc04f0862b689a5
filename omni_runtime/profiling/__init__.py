"""What each stage did and when: the timeline, and torch's traces."""
