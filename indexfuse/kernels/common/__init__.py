"""What every kernel shares: layouts, addressing, counters and launching."""
