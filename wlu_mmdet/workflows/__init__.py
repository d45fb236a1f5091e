"""What each `wlu` command does, as plain functions."""
