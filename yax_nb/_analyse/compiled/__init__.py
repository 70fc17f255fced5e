"""What XLA's compiled program can tell without running: its peak memory and its transfers between devices."""
