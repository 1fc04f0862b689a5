"""Admits and routes requests, replays them after a fault, and hands their output to the caller."""

from .coordinator import Coordinator
from .ticket import Ticket

__all__ = ["Coordinator", "Ticket"]
