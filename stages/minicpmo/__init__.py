"""MiniCPM-o 4.5. Each stage has its own module, so that a process imports only what it runs."""
