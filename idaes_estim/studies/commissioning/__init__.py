"""Commissioning: a loop under upsets, sensor faults and restarts, on a simulated plant."""
