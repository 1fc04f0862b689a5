"""The model's side: replies that are made ahead, and then passed on."""
