"""Reading, inspecting and writing configs."""
